function(gesso_use_torch target)
  target_link_libraries(${target} PRIVATE Gesso::torch)
  set_target_properties(${target} PROPERTIES DEFINE_SYMBOL "")
  if(TARGET gesso_precompiled)
    target_precompile_headers(${target} REUSE_FROM gesso_precompiled)
  endif()
endfunction()

# gesso_add_plugin(name SOURCES file... [VECTORISED file...] [CUDA file...] [NO_TORCH])
# Builds name.so with one visible symbol, the entry that GESSO_PLUGIN defines. VECTORISED names the sources that hold
# CPU kernels. The CUDA files are built if there is an nvcc, and GESSO_CUDA_KERNELS is then defined. A scheduler needs
# no LibTorch, and compiles faster with NO_TORCH.
function(gesso_add_plugin name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "NO_TORCH" "" "SOURCES;VECTORISED;CUDA")
  add_library(${name} MODULE ${arg_SOURCES})
  set_target_properties(${name} PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_link_libraries(${name} PRIVATE Gesso::core)
  target_link_options(${name} PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
  if(NOT arg_NO_TORCH)
    gesso_use_torch(${name})
    target_link_libraries(${name} PRIVATE Gesso::parts)
  endif()
  # Kernels never read errno or the floating-point flags, and keeping those exact would stop vectorisation.
  set_source_files_properties(${arg_VECTORISED} PROPERTIES
    SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "-O3;-fno-math-errno;-fno-trapping-math;-ffp-contract=fast")
  if(arg_CUDA AND NOT DEFINED GESSO_CUDA_KERNELS)
    message(FATAL_ERROR "${name} has CUDA files, which need find_package(Gesso COMPONENTS cuda).")
  endif()
  if(arg_CUDA AND GESSO_CUDA_KERNELS)
    # They include nothing of LibTorch, and bring their own runtime, which starts only when it is first called.
    add_library(${name}_cuda STATIC ${arg_CUDA})
    set_target_properties(${name}_cuda PROPERTIES POSITION_INDEPENDENT_CODE ON CUDA_VISIBILITY_PRESET hidden)
    target_link_libraries(${name} PRIVATE ${name}_cuda)
    target_compile_definitions(${name} PRIVATE GESSO_CUDA_KERNELS)
  endif()
endfunction()
