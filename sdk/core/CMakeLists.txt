configure_file(version.h.in include/gesso/version.h @ONLY)

add_library(gesso_headers INTERFACE)
target_include_directories(gesso_headers INTERFACE include "${CMAKE_CURRENT_BINARY_DIR}/include")

# The host's view of what lies behind the handles. Plugins do not get it.
add_library(gesso_runtime_headers INTERFACE)
target_include_directories(gesso_runtime_headers INTERFACE runtime)
target_link_libraries(gesso_runtime_headers INTERFACE gesso_headers)

# Debian's spdlog does not compile against the fmt in LibTorch's include folder, so these never see that folder.
add_library(gesso_core_basics OBJECT
  src/config_file.cpp src/error.cpp src/fast_path.cpp src/log.cpp src/on_host.cpp src/parse_json.cpp
  src/stored_tensors.cpp)
target_link_libraries(gesso_core_basics PRIVATE gesso_runtime_headers spdlog::spdlog nlohmann_json::nlohmann_json)

# These are here and not among the parts, so that no plugin depends on the system's PCRE2 or utf8proc.
add_library(gesso_tokenizers OBJECT
  src/tokenizer/bpe.cpp src/tokenizer/byte_level_tokenizer.cpp
  src/tokenizer/character_map.cpp src/tokenizer/clip_tokenizer.cpp src/tokenizer/spiece_file.cpp
  src/tokenizer/t5_tokenizer.cpp src/tokenizer/tokenizer.cpp src/tokenizer/tokenizer_files.cpp src/tokenizer/unicode.cpp
  src/tokenizer/unigram.cpp)
target_link_libraries(gesso_tokenizers
  PRIVATE gesso_runtime_headers nlohmann_json::nlohmann_json OpenSSL::Crypto PkgConfig::pcre2 PkgConfig::utf8proc)

add_library(gesso_core SHARED
  src/autograd.cpp src/block.cpp src/gpu_faults.cpp src/kept.cpp src/kept_results.cpp src/kernel_trial.cpp src/layers.cpp
  src/lora_layout.cpp src/meta_kernels.cpp src/meta_trace.cpp src/op_examples.cpp src/op_signatures.cpp src/op_table.cpp
  src/ops.cpp src/quantized.cpp src/scope.cpp src/spare_columns.cpp src/split.cpp src/weight.cpp)
target_link_libraries(gesso_core PUBLIC gesso_headers PRIVATE gesso_core_basics gesso_tokenizers gesso_runtime_headers)
gesso_use_torch(gesso_core)
add_library(Gesso::core ALIAS gesso_core)

foreach(target IN ITEMS gesso_core gesso_core_basics gesso_tokenizers)
  gesso_unite(${target})
endforeach()

install(TARGETS gesso_core DESTINATION lib)
install(DIRECTORY include/ "${CMAKE_CURRENT_BINARY_DIR}/include/" DESTINATION include)
