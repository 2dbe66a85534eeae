gesso_add_plugin(flux SOURCES files.cpp flux1.cpp flux2.cpp plugin.cpp transformer.cpp)
