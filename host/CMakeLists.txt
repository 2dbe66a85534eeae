add_library(gesso_host_headers INTERFACE)
target_include_directories(gesso_host_headers INTERFACE .)
target_link_libraries(gesso_host_headers INTERFACE gesso_runtime_headers nlohmann_json::nlohmann_json)

gesso_embed("${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp")

file(GLOB importers CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" import/*.cpp)

# The files that need no LibTorch, and so compile and lint much faster.
set(basics
  checkpoint/ledger.cpp checkpoint/moved_run.cpp checkpoint/run_folder.cpp checkpoint/run_status.cpp
  checkpoint/state_file.cpp checkpoint/suspects.cpp
  cli/arguments.cpp cli/caption.cpp cli/combinations.cpp cli/compare.cpp cli/config_from.cpp cli/import.cpp
  cli/serve.cpp cli/settings.cpp cli/sweep.cpp
  config/check.cpp config/dataset.cpp config/document.cpp config/dotted.cpp config/migration.cpp config/other_names.cpp
  config/quantities.cpp config/schema.cpp
  data/buckets.cpp data/caption_edits.cpp data/caption_fill.cpp data/caption_history.cpp data/caption_record.cpp
  data/caption_set.cpp data/caption_sources.cpp data/caption_table.cpp data/caption_warnings.cpp data/caption_writes.cpp
  data/duplicates.cpp data/fingerprint.cpp data/image_codec.cpp data/in_parallel.cpp data/inspection.cpp
  data/listing.cpp data/manifest.cpp data/markers.cpp data/masks.cpp data/numbered_folders.cpp data/order.cpp
  data/partners.cpp data/png_metadata.cpp data/preview.cpp data/reach.cpp data/resolutions.cpp data/sheet.cpp
  data/side_images.cpp data/validation.cpp data/variants.cpp data/views.cpp
  files/atomic_write.cpp files/changes.cpp files/child.cpp files/descriptor.cpp files/digest.cpp files/disk_space.cpp
  files/gguf_header.cpp files/mapped_file.cpp files/paths.cpp files/safetensors_header.cpp files/shared_library.cpp
  files/text_file.cpp
  hub/account.cpp hub/blob.cpp hub/destination.cpp hub/exchange.cpp hub/hash.cpp hub/http.cpp hub/lfs.cpp
  hub/outgoing.cpp hub/repository.cpp hub/retry.cpp hub/vision.cpp hub/vision_answer.cpp hub/wandb.cpp
  memory/arena.cpp memory/cards.cpp memory/driver.cpp memory/memory_settings.cpp
  model/tekken.cpp
  parallel/launcher.cpp
  plan/allocator_model.cpp plan/pace_record.cpp
  plugins/catalog.cpp plugins/note.cpp
  report/comparison.cpp report/comparison_text.cpp report/pace.cpp report/plan_text.cpp report/pusher.cpp
  report/run_reader.cpp report/tensorboard.cpp report/time_text.cpp report/trackers.cpp report/wandb_reporter.cpp
  report/webhook.cpp
  run/time_limit.cpp
  util/place.cpp util/progress.cpp util/signals.cpp util/system.cpp util/text.cpp util/watchdog.cpp
  web/api.cpp web/bin.cpp web/clone.cpp web/form.cpp web/jobs.cpp web/listener.cpp web/roots.cpp web/run_files.cpp
  web/run_view.cpp web/runs.cpp web/server.cpp
  ${importers})
set(decoders data/bitmaps.cpp data/exif_chunk.cpp data/vips_codec.cpp data/vips_image.cpp data/vips_masks.cpp)
file(GLOB others CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" */*.cpp)
list(REMOVE_ITEM others ${basics} ${decoders})

add_library(gesso_host_basics OBJECT ${basics} "${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp")
target_link_libraries(gesso_host_basics
  PRIVATE gesso_host_headers Boost::filesystem OpenSSL::Crypto PkgConfig::curl PkgConfig::utf8proc PkgConfig::xxhash
  PkgConfig::yaml ZLIB::ZLIB ${CMAKE_DL_LIBS})
target_precompile_headers(gesso_host_basics
  PRIVATE <algorithm> <cmath> <deque> <filesystem> <functional> <optional> <set> <sstream> <variant> <nlohmann/json.hpp>)
target_include_directories(gesso_host_basics SYSTEM PRIVATE "${GESSO_TOML_INCLUDE}")

add_library(gesso_host STATIC ${others})
target_link_libraries(gesso_host PUBLIC gesso_host_headers Gesso::core Torch::cuda PRIVATE gesso_host_basics)
gesso_use_torch(gesso_host)

# LibTorch has Gloo inside it, but not its headers. Those of Debian's libgloo-dev serve; its library is not linked.
set_source_files_properties(parallel/backends.cpp PROPERTIES COMPILE_DEFINITIONS USE_C10D_GLOO)
find_path(GESSO_NCCL_INCLUDE nccl.h HINTS "${GESSO_TORCH}/../nvidia/nccl/include")
if(GESSO_CUDA_HEADERS)
  set_source_files_properties(memory/gpu_allocator.cpp PROPERTIES COMPILE_DEFINITIONS GESSO_CUDA_HEADERS)
  target_include_directories(gesso_host SYSTEM PRIVATE ${GESSO_CUDA_INCLUDES})
endif()
if(GESSO_CUDA_HEADERS AND GESSO_NCCL_INCLUDE)
  set_source_files_properties(parallel/nccl.cpp PROPERTIES COMPILE_DEFINITIONS USE_C10D_NCCL)
  target_include_directories(gesso_host SYSTEM PRIVATE "${GESSO_NCCL_INCLUDE}")
endif()

find_library(GESSO_STB stb REQUIRED)
add_library(pictures MODULE ${decoders})
target_link_libraries(pictures PRIVATE gesso_host_headers Boost::headers PkgConfig::exif PkgConfig::fontconfig PkgConfig::vips
  "${GESSO_STB}")
set_target_properties(pictures PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/gesso")

foreach(target IN ITEMS gesso_host gesso_host_basics pictures)
  gesso_unite(${target})
endforeach()

add_executable(gesso main.cpp)
target_link_libraries(gesso PRIVATE gesso_host Torch::headers Torch::libraries)

install(TARGETS gesso DESTINATION libexec)
install(TARGETS pictures DESTINATION lib/gesso)
