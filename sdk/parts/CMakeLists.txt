add_library(gesso_parts STATIC
  src/autoencoder.cpp src/autoencoder_files.cpp src/clip.cpp src/ddpm.cpp src/embeddings.cpp src/flow.cpp
  src/flow_model.cpp src/language_layers.cpp src/language_model.cpp src/layout.cpp src/miniature.cpp
  src/qwen_encoder.cpp src/qwen_image_vae.cpp src/single_file.cpp src/t5.cpp)
target_include_directories(gesso_parts PUBLIC include)
target_link_libraries(gesso_parts PUBLIC Gesso::core)
gesso_use_torch(gesso_parts)
add_library(Gesso::parts ALIAS gesso_parts)

install(TARGETS gesso_parts DESTINATION lib)
install(DIRECTORY include/ DESTINATION include)
