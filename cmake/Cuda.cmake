# Sets GESSO_CUDA_KERNELS, and enables the CUDA language, when there is an nvcc of LibTorch's CUDA version.
# Sets GESSO_CUDA_HEADERS when LibTorch's CUDA headers can be used, which NCCL needs. That takes no nvcc.

set(GESSO_CUDA_KERNELS OFF)
find_program(GESSO_NVCC nvcc DOC "The CUDA compiler; OFF builds no kernels")
if(GESSO_NVCC)
  execute_process(COMMAND "${GESSO_NVCC}" --version OUTPUT_VARIABLE nvcc_banner)
  if(nvcc_banner MATCHES "release ${LibTorch_CUDA_MAJOR}\\.")
    set(GESSO_CUDA_KERNELS ON)
    set(CMAKE_CUDA_COMPILER "${GESSO_NVCC}")
    set(CMAKE_CUDA_STANDARD 17)  # CMake before 3.25.2 cannot ask nvcc for 20
    if(NOT CMAKE_CUDA_ARCHITECTURES)
      set(CMAKE_CUDA_ARCHITECTURES 75 80 90)
    endif()
    enable_language(CUDA)
  endif()
endif()

# LibTorch's CUDA headers need those of cuBLAS and others, which a small toolkit lacks and PyTorch's wheels bring.
file(GLOB wheel_includes "${GESSO_TORCH}/../nvidia/cu*/include")
set(GESSO_CUDA_INCLUDES ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${wheel_includes})
set(GESSO_CUDA_HEADERS ${GESSO_CUDA_KERNELS})
foreach(folder IN LISTS wheel_includes)
  if(EXISTS "${folder}/crt/host_config.h" AND NOT LibTorch_CUDA_MAJOR STREQUAL "none")
    set(GESSO_CUDA_HEADERS ON)
  endif()
endforeach()
message(STATUS "CUDA kernels: ${GESSO_CUDA_KERNELS}, headers: ${GESSO_CUDA_HEADERS}")
