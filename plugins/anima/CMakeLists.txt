gesso_add_plugin(anima SOURCES anima.cpp files.cpp text.cpp transformer.cpp)
