gesso_add_plugin(sdxl SOURCES controlnet.cpp files.cpp plugin.cpp prediction.cpp sd15.cpp sdxl.cpp t2i_adapter.cpp
                 task.cpp unet.cpp unet_model.cpp)
