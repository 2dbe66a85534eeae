gesso_add_plugin(compile
  SOURCES
    plugin.cpp tuner.cpp graph_runner.cpp
    fused/attention.cpp fused/attention_backends.cpp fused/eight_bit.cpp fused/launch_cpu.cpp fused/layer_ops.cpp
    fused/linear.cpp fused/row_ops.cpp fused/rows.cpp
  VECTORISED fused/launch_cpu.cpp
  CUDA fused/launch_cuda.cu)

if(GESSO_CUDA_KERNELS)
  target_include_directories(compile SYSTEM PRIVATE ${GESSO_CUDA_INCLUDES})
  target_link_libraries(compile PRIVATE Torch::cuda)
endif()
