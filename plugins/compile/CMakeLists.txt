gesso_add_plugin(compile SOURCES plugin.cpp fused/launch_cpu.cpp fused/linear.cpp fused/row_ops.cpp)
# The kernels never read errno or the floating-point flags, and keeping them exact would stop vectorisation.
set_source_files_properties(fused/launch_cpu.cpp PROPERTIES
  SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "-O3;-fno-math-errno;-fno-trapping-math;-ffp-contract=fast")

if(GESSO_CUDA_KERNELS)
  # The CUDA file includes nothing of LibTorch, and brings its own runtime, which starts only when it is first called.
  add_library(compile_cuda STATIC fused/launch_cuda.cu)
  set_target_properties(compile_cuda PROPERTIES POSITION_INDEPENDENT_CODE ON CUDA_VISIBILITY_PRESET hidden)
  target_link_libraries(compile PRIVATE compile_cuda)
  target_compile_definitions(compile PRIVATE GESSO_CUDA_KERNELS)
endif()
