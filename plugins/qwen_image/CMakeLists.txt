gesso_add_plugin(qwen_image SOURCES
  edit_encoder.cpp files.cpp qwen_image.cpp resize.cpp transformer.cpp vision_tower.cpp)
