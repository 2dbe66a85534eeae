gesso_add_plugin(flux SOURCES controlnet.cpp files.cpp flux1.cpp flux2.cpp plugin.cpp references.cpp transformer.cpp)
