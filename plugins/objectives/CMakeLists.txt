gesso_add_plugin(objectives SOURCES denoising.cpp)
