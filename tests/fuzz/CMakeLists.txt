# With GESSO_FUZZ, which needs clang, these are libFuzzer programs. Without it they are declared for clang-tidy.
add_library(gesso_fuzzed STATIC EXCLUDE_FROM_ALL)
foreach(source IN ITEMS
    checkpoint/ledger checkpoint/state_file data/caption_table files/atomic_write files/changes files/descriptor
    files/digest files/disk_space files/gguf_header files/mapped_file files/paths files/safetensors_header
    files/text_file import/onetrainer_versions import/reading import/shell_words import/yaml plugins/note
    util/watchdog util/signals util/system util/text)
  target_sources(gesso_fuzzed PRIVATE "${PROJECT_SOURCE_DIR}/host/${source}.cpp")
endforeach()
target_link_libraries(gesso_fuzzed PUBLIC gesso_host_headers PRIVATE gesso_core_basics PkgConfig::xxhash PkgConfig::yaml)

add_custom_target(fuzzers)
foreach(name IN ITEMS caption_table checkpoint gguf import_files onetrainer_versions plugin_note safetensors tokenizer)
  if(GESSO_FUZZ)
    add_executable(fuzz-${name} ${name}.cpp)
    target_link_libraries(fuzz-${name} PRIVATE gesso_fuzzed gesso_tokenizers -fsanitize=fuzzer)
  else()
    add_library(fuzz-${name} OBJECT EXCLUDE_FROM_ALL ${name}.cpp)
    target_link_libraries(fuzz-${name} PRIVATE gesso_host_headers gesso_tokenizers)
  endif()
  add_dependencies(fuzzers fuzz-${name})
endforeach()
