gesso_add_plugin(qwen_image SOURCES files.cpp qwen_image.cpp transformer.cpp)
