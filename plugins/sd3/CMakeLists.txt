gesso_add_plugin(sd3 SOURCES controlnet.cpp files.cpp sd3.cpp transformer.cpp)
