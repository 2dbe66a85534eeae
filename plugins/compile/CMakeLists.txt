gesso_add_plugin(compile
  SOURCES
    plugin.cpp tuner.cpp graph_runner.cpp
    fused/attention.cpp fused/attention_backends.cpp fused/copied_loras.cpp fused/cpu_product.cpp fused/eight_bit.cpp
    fused/gate_ops.cpp fused/group_norm.cpp fused/head_ops.cpp fused/launch_cpu.cpp fused/layer_ops.cpp
    fused/library_product.cpp fused/linear.cpp fused/norm_ops.cpp fused/residual_link.cpp fused/rows.cpp
    fused/separate_loras.cpp fused/tiles_cpu.cpp fused/widening.cpp
  VECTORISED fused/cpu_product.cpp fused/launch_cpu.cpp fused/tiles_cpu.cpp
  CUDA fused/launch_cuda.cu fused/tiles_cuda.cu)

if(GESSO_CUDA_KERNELS)
  target_include_directories(compile SYSTEM PRIVATE ${GESSO_CUDA_INCLUDES})
  target_link_libraries(compile PRIVATE Torch::cuda)
endif()
