add_library(gesso_tokenizers STATIC
  src/tokenizer/bpe.cpp src/tokenizer/byte_level_tokenizer.cpp
  src/tokenizer/character_map.cpp src/tokenizer/clip_tokenizer.cpp src/tokenizer/spiece_file.cpp
  src/tokenizer/t5_tokenizer.cpp src/tokenizer/tokenizer.cpp src/tokenizer/tokenizer_files.cpp src/tokenizer/unicode.cpp
  src/tokenizer/unigram.cpp)
target_include_directories(gesso_tokenizers PUBLIC include)
target_link_libraries(gesso_tokenizers
  PUBLIC gesso_headers
  PRIVATE gesso_runtime_headers Boost::headers nlohmann_json::nlohmann_json PkgConfig::pcre2 PkgConfig::utf8proc)

add_library(gesso_parts STATIC
  src/autoencoder.cpp src/autoencoder_files.cpp src/clip.cpp src/ddpm.cpp src/embeddings.cpp src/flow.cpp
  src/language_model.cpp src/layout.cpp src/single_file.cpp src/t5.cpp)
target_link_libraries(gesso_parts PUBLIC gesso_tokenizers Gesso::core)
gesso_use_torch(gesso_parts)
add_library(Gesso::parts ALIAS gesso_parts)
