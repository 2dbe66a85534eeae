gesso_add_plugin(sd3 SOURCES files.cpp sd3.cpp transformer.cpp)
