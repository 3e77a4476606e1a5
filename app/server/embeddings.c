/* /v1/embeddings, in OpenAI's shape. */
#include <openssl/evp.h>

#include "base/floats.h"
#include "server/batches.h"
#include "server/fields.h"
#include "server/routes.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "base64 is of little-endian floats");

static size_t base64_length(size_t width) {
    return 4 * TN_DIVIDE_UP(width * sizeof(float), 3);
}

static void write_base64(tn_buffer *out, const float *numbers, size_t width) {
    char *room = tn_buffer_extend(out, base64_length(width)); /* and the NUL after it */
    if (room) {
        EVP_EncodeBlock((uint8_t *)room, (const uint8_t *)numbers, (int)(width * sizeof(float)));
    }
}

static void write_vectors(tn_call *call, const tine_results *results, size_t first, bool base64) {
    tn_buffer *out = &call->output;
    for (size_t i = first; i < results->count; i++) {
        tn_buffer_printf(out, "%s{\"object\":\"embedding\",\"index\":%zu,\"embedding\":%c",
                         i ? "," : "{\"object\":\"list\",\"data\":[", i, base64 ? '"' : '[');
        (base64 ? write_base64 : tn_append_floats)(out, results->numbers + i * results->width,
                                                   results->width);
        tn_buffer_append(out, tn_str_of(base64 ? "\"}" : "]}"));
    }
    if (results->count == call->input_count) {
        tn_buffer_append(out, tn_str_of("],"));
        tn_batches_write_usage(call);
        tn_buffer_append(out, tn_str_of("}"));
    }
}

static void write_as_floats(tn_call *call, const tine_results *results, size_t first) {
    write_vectors(call, results, first, false);
}

static void write_as_base64(tn_call *call, const tine_results *results, size_t first) {
    write_vectors(call, results, first, true);
}

static const tn_writer float_writer = {.results = write_as_floats};
static const tn_writer base64_writer = {.results = write_as_base64};

static bool read_writer(const tn_writer **out, tn_call *call) {
    const char *field = "encoding_format";
    const tn_json *format = tn_json_get(call->json, field);
    const bool is_string = tn_json_is(format, TN_JSON_STRING);
    *out = is_string && tn_str_is(format->string, "base64") ? &base64_writer : &float_writer;
    return !format || *out == &base64_writer || (is_string && tn_str_is(format->string, "float")) ||
           TN_REFUSE_FIELD(call, field, "%s must be \"float\" or \"base64\"", field);
}

/* Clients that send ids make them with OpenAI's tokenizer, so their vectors would be nonsense. */
static bool read_inputs(tine_batch_request *request, tn_call *call) {
    const tn_json *given = tn_json_get(call->json, "input");
    const bool several = tn_json_is(given, TN_JSON_ARRAY);
    if (!several && !tn_json_is(given, TN_JSON_STRING)) {
        return TN_REFUSE_FIELD(call, "input", "input must be a string or an array of strings");
    }
    const tn_json *items = several ? given->items : given;
    const size_t count = several ? given->count : 1;
    if (count > 0 && (items[0].kind == TN_JSON_INTEGER || items[0].kind == TN_JSON_ARRAY)) {
        return TN_REFUSE_FIELD(call, "input",
                               "input has token ids, which clients make with OpenAI's tokenizer "
                               "and not with this model's; send text instead (in LangChain, set "
                               "check_embedding_ctx_length=False)");
    }
    tine_input *inputs = tn_batches_add_inputs(request, call, "input", count);
    for (size_t i = 0; inputs && i < count; i++) {
        if (items[i].kind != TN_JSON_STRING) {
            return TN_REFUSE_FIELD(call, "input", "input[%zu]: expected a string, found %s", i,
                                   tn_json_kind_name(items[i].kind));
        }
        inputs[i] = (tine_input){items[i].string.data, .text_length = items[i].string.length};
    }
    return inputs != NULL;
}

bool tn_route_embeddings(tn_call *call) {
    tine_batch_request request;
    const tn_writer *writer = NULL;
    if (!tn_batches_read_request(&request, call, "embedding") || !read_writer(&writer, call) ||
        !tn_read_integer(&request.dimensions, call, "dimensions", 1,
                         call->engine->info.dimensions) ||
        !read_inputs(&request, call)) {
        return false;
    }
    /* Floats are seldom shorter than base64, so this spares computing what could not be sent. */
    const size_t width = request.dimensions ? request.dimensions : call->engine->info.dimensions;
    if (!tn_call_check_answer(call, request.input_count * base64_length(width),
                              "give fewer inputs") ||
        !tn_batches_open(call, &request, "input")) {
        return false;
    }
    call->writer = writer;
    return true;
}
