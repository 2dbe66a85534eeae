gesso_add_plugin(krea2 SOURCES files.cpp krea2.cpp transformer.cpp)
