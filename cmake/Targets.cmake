# Every file that includes LibTorch shares one precompiled header, so all of them need the same compiler flags.
add_library(gesso_torch INTERFACE)
target_link_libraries(gesso_torch INTERFACE Torch::headers Torch::libraries)
# at::parallel_for is a template. It calls the OpenMP runtime that LibTorch brings.
target_compile_options(gesso_torch INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-fopenmp>)
target_link_options(gesso_torch INTERFACE -fopenmp)

file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/precompiled.cpp" CONTENT "")
add_library(gesso_precompiled OBJECT "${PROJECT_BINARY_DIR}/precompiled.cpp")
target_link_libraries(gesso_precompiled PRIVATE gesso_torch)
target_precompile_headers(gesso_precompiled PRIVATE <ATen/ATen.h> <filesystem> <nlohmann/json.hpp>)

function(gesso_use_torch target)
  target_link_libraries(${target} PRIVATE gesso_torch)
  target_precompile_headers(${target} REUSE_FROM gesso_precompiled)
  set_target_properties(${target} PROPERTIES DEFINE_SYMBOL "")
endfunction()

# gesso_add_plugin(name SOURCES file... [VECTORISED file...] [CUDA file...] [DIRECTORY folder] [NO_TORCH])
# Builds name.so with one visible symbol, the entry that GESSO_PLUGIN defines. VECTORISED names the sources that hold
# CPU kernels. The CUDA files are built if there is an nvcc, and GESSO_CUDA_KERNELS is then defined.
function(gesso_add_plugin name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "NO_TORCH" "DIRECTORY" "SOURCES;VECTORISED;CUDA")
  if(NOT arg_DIRECTORY)
    set(arg_DIRECTORY "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/gesso/plugins")
  endif()
  add_library(${name} MODULE ${arg_SOURCES})
  set_target_properties(${name} PROPERTIES
    PREFIX "" CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY "${arg_DIRECTORY}")
  target_link_libraries(${name} PRIVATE Gesso::core)
  target_link_options(${name} PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
  if(NOT arg_NO_TORCH)
    gesso_use_torch(${name})
  endif()
  # Kernels never read errno or the floating-point flags, and keeping those exact would stop vectorisation.
  set_source_files_properties(${arg_VECTORISED} PROPERTIES
    SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "-O3;-fno-math-errno;-fno-trapping-math;-ffp-contract=fast")
  if(arg_CUDA AND GESSO_CUDA_KERNELS)
    # They include nothing of LibTorch, and bring their own runtime, which starts only when it is first called.
    add_library(${name}_cuda STATIC ${arg_CUDA})
    set_target_properties(${name}_cuda PROPERTIES POSITION_INDEPENDENT_CODE ON CUDA_VISIBILITY_PRESET hidden)
    target_link_libraries(${name} PRIVATE ${name}_cuda)
    target_compile_definitions(${name} PRIVATE GESSO_CUDA_KERNELS)
  endif()
endfunction()
