gesso_add_plugin(optimizers
  SOURCES adafactor.cpp fused_optimizers.cpp fused_pass.cpp launch_cpu.cpp plugin.cpp prodigy.cpp schedule_free.cpp sgd.cpp
  VECTORISED launch_cpu.cpp
  CUDA launch_cuda.cu)
