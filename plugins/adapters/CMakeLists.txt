gesso_add_plugin(adapters
  SOURCES column_dora.cpp custom_diffusion.cpp dora.cpp locon.cpp loha.cpp lokr.cpp lora.cpp plugin.cpp side_networks.cpp)
