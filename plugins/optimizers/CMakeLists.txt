gesso_add_plugin(optimizers
  SOURCES adafactor.cpp came.cpp distance.cpp fused_optimizers.cpp fused_pass.cpp launch_cpu.cpp muon.cpp plugin.cpp
    prodigy.cpp prodigy_schedule_free.cpp schedule_free.cpp sgd.cpp stack.cpp
  VECTORISED launch_cpu.cpp
  CUDA launch_cuda.cu)
