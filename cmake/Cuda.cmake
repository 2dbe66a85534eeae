# Sets GESSO_CUDA_KERNELS, and enables the CUDA language, when there is an nvcc of LibTorch's CUDA version.

set(GESSO_CUDA_KERNELS OFF)
find_program(GESSO_NVCC nvcc DOC "The CUDA compiler; OFF builds no kernels")
if(GESSO_NVCC)
  execute_process(COMMAND "${GESSO_NVCC}" --version OUTPUT_VARIABLE nvcc_banner)
  if(nvcc_banner MATCHES "release ${LibTorch_CUDA_MAJOR}\\.")
    set(GESSO_CUDA_KERNELS ON)
    set(CMAKE_CUDA_COMPILER "${GESSO_NVCC}")
    set(CMAKE_CUDA_STANDARD 17)  # CMake 3.25.1 cannot ask nvcc for 20
    if(NOT CMAKE_CUDA_ARCHITECTURES)
      set(CMAKE_CUDA_ARCHITECTURES 75 80 90)
    endif()
    enable_language(CUDA)
    # LibTorch's CUDA headers need those of cuBLAS and others, which a small toolkit lacks and PyTorch's wheels bring.
    file(GLOB wheel_includes "${GESSO_TORCH}/../nvidia/cu*/include")
    set(GESSO_CUDA_INCLUDES ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${wheel_includes})
  endif()
endif()
message(STATUS "CUDA kernels: ${GESSO_CUDA_KERNELS}")
