gesso_add_plugin(sdxl SOURCES files.cpp sdxl.cpp unet.cpp)
