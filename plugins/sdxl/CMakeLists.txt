gesso_add_plugin(sdxl SOURCES files.cpp prediction.cpp sdxl.cpp unet.cpp)
