gesso_add_plugin(compile
  SOURCES plugin.cpp fused/launch_cpu.cpp fused/linear.cpp fused/row_ops.cpp
  VECTORISED fused/launch_cpu.cpp
  CUDA fused/launch_cuda.cu)
