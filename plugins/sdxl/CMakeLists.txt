gesso_add_plugin(sdxl SOURCES files.cpp sdxl.cpp unet.cpp)
target_link_libraries(sdxl PRIVATE Gesso::parts)
