gesso_add_plugin(compile
  SOURCES
    plugin.cpp tuner.cpp graph_runner.cpp
    fused/attention.cpp fused/attention_backends.cpp fused/copied_loras.cpp fused/eight_bit.cpp fused/gate_ops.cpp
    fused/group_norm.cpp fused/head_ops.cpp fused/launch_cpu.cpp fused/layer_ops.cpp fused/library_product.cpp
    fused/linear.cpp fused/norm_ops.cpp fused/residual_link.cpp fused/rows.cpp fused/separate_loras.cpp
    fused/tiles_cpu.cpp fused/widening.cpp
  VECTORISED fused/launch_cpu.cpp fused/tiles_cpu.cpp
  CUDA fused/launch_cuda.cu fused/tiles_cuda.cu)

# The benchmark's peer gets this too.
add_library(cpu_product OBJECT fused/cpu_product.cpp)
set_target_properties(cpu_product PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_compile_options(cpu_product PRIVATE -O3)
target_link_libraries(cpu_product PUBLIC Gesso::torch)
target_link_libraries(compile PRIVATE cpu_product)

if(GESSO_CUDA_KERNELS)
  target_include_directories(compile SYSTEM PRIVATE ${GESSO_CUDA_INCLUDES})
  target_link_libraries(compile PRIVATE Torch::cuda)
endif()
