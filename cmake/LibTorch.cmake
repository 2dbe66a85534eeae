# Imports the LibTorch in GESSO_TORCH as Gesso::torch and Torch::cuda. PyTorch's own TorchConfig.cmake is not
# used, because it demands a CUDA toolkit.

set(GESSO_TORCH "$ENV{GESSO_TORCH}" CACHE PATH "PyTorch's package folder, or a LibTorch: it holds include/ and lib/")
if(NOT EXISTS "${GESSO_TORCH}/lib/libtorch_cpu.so")
  message(FATAL_ERROR "No LibTorch in '${GESSO_TORCH}'. Run ./dev build, or set GESSO_TORCH to PyTorch's folder.")
endif()

file(STRINGS "${GESSO_TORCH}/include/torch/headeronly/version.h" version_lines REGEX "define TORCH_VERSION_(MAJOR|MINOR|PATCH)")
string(REGEX MATCHALL "[0-9]+" version_parts "${version_lines}")
list(JOIN version_parts "." LibTorch_VERSION)
if(LibTorch_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Gesso needs LibTorch 2.11 or later, and ${GESSO_TORCH} has ${LibTorch_VERSION}.")
endif()

add_library(Torch::headers INTERFACE IMPORTED)
target_include_directories(Torch::headers INTERFACE "${GESSO_TORCH}/include" "${GESSO_TORCH}/include/torch/csrc/api/include")

add_library(Torch::libraries INTERFACE IMPORTED)
target_link_libraries(Torch::libraries INTERFACE "${GESSO_TORCH}/lib/libtorch_cpu.so" "${GESSO_TORCH}/lib/libc10.so")

# at::parallel_for is a template. It calls the OpenMP runtime that LibTorch brings.
add_library(Gesso::torch INTERFACE IMPORTED)
target_link_libraries(Gesso::torch INTERFACE Torch::headers Torch::libraries)
target_compile_options(Gesso::torch INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-fopenmp>)
target_link_options(Gesso::torch INTERFACE -fopenmp)

# Nothing refers to libtorch_cuda's symbols. It registers its kernels when it is loaded.
add_library(Torch::cuda INTERFACE IMPORTED)
set(LibTorch_CUDA_MAJOR "none")
if(EXISTS "${GESSO_TORCH}/lib/libtorch_cuda.so")
  file(STRINGS "${GESSO_TORCH}/lib/libc10_cuda.so" runtime REGEX "^libcudart\\.so\\.[0-9]+$" LIMIT_COUNT 1)
  string(REGEX MATCH "[0-9]+$" LibTorch_CUDA_MAJOR "${runtime}")
  target_link_libraries(Torch::cuda INTERFACE
    "-Wl,--push-state,--no-as-needed" "${GESSO_TORCH}/lib/libtorch_cuda.so" "-Wl,--pop-state"
    "${GESSO_TORCH}/lib/libc10_cuda.so")
endif()
message(STATUS "LibTorch ${LibTorch_VERSION} (CUDA: ${LibTorch_CUDA_MAJOR}) in ${GESSO_TORCH}")
