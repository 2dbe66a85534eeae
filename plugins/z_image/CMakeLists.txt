gesso_add_plugin(z_image SOURCES files.cpp z_image.cpp transformer.cpp)
