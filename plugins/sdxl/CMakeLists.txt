gesso_add_plugin(sdxl SOURCES files.cpp plugin.cpp prediction.cpp sd15.cpp sdxl.cpp unet.cpp unet_model.cpp)
