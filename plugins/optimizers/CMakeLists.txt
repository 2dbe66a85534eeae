gesso_add_plugin(optimizers SOURCES adamw.cpp)
