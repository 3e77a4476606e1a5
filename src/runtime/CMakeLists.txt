tine_add_part(runtime
  SOURCES answer.c census.c fusions.c image_cache.c image_rows.c model.c offload.c page_pool.c placement.c prefix_tree.c
    placeholders.c prompt_images.c
    prompt.c roster.c scheduler.c sequence.c session.c settings.c speed_limit.c stats.c stops.c
    store_plan.c stores.c stream.c transcript.c vision.c vision_plan.c
    passage.c passage_chat.c
    batch.c batcher.c intake.c packer.c
  LIBRARIES PkgConfig::XXHASH)
