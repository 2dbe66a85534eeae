gesso_add_plugin(adapters SOURCES column_dora.cpp dora.cpp lokr.cpp lora.cpp plugin.cpp)
