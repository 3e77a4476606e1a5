pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET GLOBAL libxxhash>=0.8)

tine_add_part(tokenizer
  SOURCES added.c bpe.c charsmap.c decoder.c detokenizer.c encode.c fields.c load.c model.c
    normal_form.c normalizer.c oniguruma.c pattern.c post_processor.c pre_tokenizer.c rewrite.c
    segments.c trie.c unicode.c unicode_age.c unigram.c vocabulary.c wordpiece.c
  LIBRARIES PkgConfig::PCRE2 PkgConfig::UTF8PROC PkgConfig::XXHASH)
