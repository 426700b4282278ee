# A layer is a folder. It sees the headers of the layers that it links, and of no others.
add_library(headrace STATIC)
add_library(headrace::headrace ALIAS headrace)

function(headrace_layer name)
  cmake_parse_arguments(layer "" "" "SOURCES;USES" ${ARGN})
  list(TRANSFORM layer_SOURCES PREPEND ${name}/)
  add_library(headrace_${name} OBJECT ${layer_SOURCES})
  target_include_directories(headrace_${name} PUBLIC ${name} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(headrace_${name} PUBLIC ${layer_USES})
  headrace_warnings(headrace_${name})
  target_sources(headrace PRIVATE $<TARGET_OBJECTS:headrace_${name}>)
endfunction()

if(HEADRACE_HAS_CUDA)
  set(gpu_sources cuda_batches.cpp cuda_checksums.cu cuda_context.cpp cuda_decode_lane.cpp
                  cuda_device.cpp cuda_fence.cpp cuda_gather.cu cuda_kernels.cu cuda_moves.cpp
                  cuda_pin.cpp cuda_stopwatch.cpp)
  set(gpu_libraries CUDA::cudart_static)
else()
  set(gpu_sources no_cuda.cpp)
endif()

headrace_layer(base
  SOURCES blocking_pool.cpp crc32c.cpp dtype.cpp error.cpp files.cpp json_text.cpp
          library_search.cpp mounts.cpp report.cpp settings.cpp system.cpp tally.cpp tensor.cpp
          text.cpp threads.cpp unforked.cpp url.cpp waiting.cpp
  USES fmt::fmt nlohmann_json::nlohmann_json)
headrace_layer(codec
  SOURCES compressor.cpp frame.cpp frames.cpp framing.cpp gdeflate.cpp planes.cpp
  USES headrace_base)
headrace_layer(format
  SOURCES box.cpp checksums.cpp front.cpp header_json.cpp index.cpp manifest.cpp names.cpp
          new_header.cpp npy.cpp packed.cpp safetensors.cpp seal.cpp sniff.cpp
  USES headrace_codec)
headrace_layer(cufile
  SOURCES checks.cpp config.cpp library.cpp session.cpp witness.cpp
  USES headrace_base)
headrace_layer(telemetry
  SOURCES counters.cpp diagnose.cpp nvtx.cpp prometheus.cpp stats_json.cpp trace.cpp
  USES headrace_base)
headrace_layer(core
  SOURCES backlog.cpp block_sums.cpp chunk.cpp cutter.cpp decode_batch.cpp decode_flight.cpp
          decode_queue.cpp decoding.cpp job.cpp ledger.cpp meter.cpp piece.cpp pipeline.cpp plan.cpp
          router.cpp sizing.cpp slab_pool.cpp slot_pool.cpp staging_memory.cpp transfer.cpp
  USES headrace_codec headrace_telemetry)
headrace_layer(store
  SOURCES access.cpp cufile_engine.cpp cufile_store.cpp file_store.cpp huge_pages.cpp
          intermittent_store.cpp io_queue.cpp mapped_copier.cpp residency.cpp uncached_file.cpp
          uring_queue.cpp
  USES headrace_core headrace_cufile)
headrace_layer(remote
  SOURCES aws_profile.cpp backoff.cpp cache_entry.cpp cache_folder.cpp cached_store.cpp
          credentials.cpp curl_loop.cpp curl_transfer.cpp failures.cpp http_client.cpp
          http_object.cpp hub.cpp link.cpp local_copy.cpp multipart.cpp pace.cpp remote_space.cpp
          s3.cpp s3_listing.cpp target.cpp upload_store.cpp url_store.cpp
  USES headrace_core)
headrace_layer(device
  SOURCES host_device.cpp host_gather.cpp nvcomp.cpp ${gpu_sources}
  USES headrace_core ${gpu_libraries})
headrace_layer(ops
  SOURCES allocation.cpp check.cpp file.cpp fill.cpp folder.cpp listed_shard.cpp load.cpp
          load_into.cpp matching.cpp model.cpp objects.cpp open_source.cpp overlap.cpp ranges.cpp
          read_ahead.cpp reader.cpp relay.cpp runtime.cpp selection.cpp shard.cpp strides.cpp
          verify.cpp
  USES headrace_core headrace_format)
headrace_layer(save
  SOURCES bucket_draft.cpp checkpoints.cpp copier.cpp copy.cpp draft.cpp durable.cpp errands.cpp
          estimate.cpp folder_draft.cpp launch.cpp open_step.cpp outgoing.cpp packer.cpp ranks.cpp
          repack.cpp run_folder.cpp save.cpp save_queue.cpp shelf.cpp snapshot.cpp staged.cpp
          writer.cpp
  USES headrace_ops)
headrace_layer(dataset
  SOURCES catalog.cpp course.cpp dataset.cpp feeder.cpp field.cpp open_shards.cpp order.cpp pass.cpp
          record_file.cpp ring.cpp shard_list.cpp
  USES headrace_ops)
headrace_layer(factory
  SOURCES backends.cpp cache.cpp
  USES headrace_ops headrace_store headrace_remote headrace_device)
headrace_layer(bench
  SOURCES conclusions.cpp config_file.cpp hops.cpp job_file.cpp jobs.cpp run.cpp scratch.cpp
          scratch_model.cpp survey.cpp sweeps.cpp
  USES headrace_factory)
headrace_layer(doctor
  SOURCES case.cpp doctor.cpp drawing.cpp facts.cpp probe_child.cpp probe_host.cpp probe_network.cpp
          probe_parent.cpp probe_pci.cpp probe_storage.cpp probe_topology.cpp probe_trial.cpp
          rules_devices.cpp rules_drivers.cpp rules_mount.cpp rules_payoff.cpp rules_process.cpp
          rules_tree.cpp rules_trial.cpp sysfs.cpp tree.cpp verdict.cpp
  USES headrace_bench)
# Nothing in these is in a hurry, and they build in half the time.
target_compile_options(headrace_remote PRIVATE $<$<CONFIG:Release>:-O1>)
target_compile_options(headrace_doctor PRIVATE $<$<CONFIG:Release>:-O1>)

target_include_directories(headrace_base SYSTEM PRIVATE ${ISAL_INCLUDE_DIR})
target_include_directories(headrace_codec SYSTEM PRIVATE ${LZ4_INCLUDE_DIR} ${ZSTD_INCLUDE_DIR})
target_include_directories(headrace_store SYSTEM PRIVATE ${URING_INCLUDE_DIR})
target_include_directories(headrace_remote SYSTEM PRIVATE ${CURL_INCLUDE_DIR} ${CRYPTO_INCLUDE_DIR}
                                                          ${PUGIXML_INCLUDE_DIR})
target_include_directories(headrace_doctor SYSTEM PRIVATE ${HWLOC_INCLUDE_DIR})
if(HEADRACE_HAS_CUDA)
  target_include_directories(headrace_telemetry SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()
target_compile_definitions(headrace_factory PRIVATE HEADRACE_VERSION="${PROJECT_VERSION}")

set_target_properties(headrace PROPERTIES LINKER_LANGUAGE CXX)
target_compile_features(headrace PUBLIC cxx_std_20)
target_include_directories(headrace PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(headrace PRIVATE fmt::fmt ${ISAL_LIBRARY} ${URING_LIBRARY} ${CURL_LIBRARY}
                                       ${CRYPTO_LIBRARY} ${PUGIXML_LIBRARY} ${LZ4_LIBRARY}
                                       ${ZSTD_LIBRARY} Threads::Threads ${gpu_libraries}
                                       ${CMAKE_DL_LIBS})
