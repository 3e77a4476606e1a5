/* Picks the boundaries at which later chats are likeliest to differ from this one. */
#include "text/template/boundaries.h"

#include "base/memory.h"

typedef struct findings {
    size_t opening;  /* of the first message after the system's */
    size_t response; /* to the last user's message, whose thinking a next one makes old */
    size_t end;      /* of the latest message */
    size_t latest[TN_CHAT_BOUNDARIES]; /* a ring */
    size_t count;
    bool awaits_response;
} findings;

/* A template may change how it opens the assistant's message, so that one's boundary is the end of
 * the message before. */
static void note_message(findings *found, tn_chat_turn turn, size_t start) {
    const size_t boundary = turn == TURN_ASSISTANT ? found->end : start;
    if (!found->opening && turn != TURN_SYSTEM && turn != TURN_DEVELOPER) {
        found->opening = boundary;
    }
    if (found->awaits_response) {
        found->response = found->end;
    }
    found->awaits_response = turn == TURN_USER;
    found->latest[found->count++ % TN_CHAT_BOUNDARIES] = boundary;
}

static void add(tn_chat_prompt *prompt, size_t boundary) {
    bool wanted = boundary > 0 && prompt->boundary_count < TN_CHAT_BOUNDARIES;
    for (size_t i = 0; i < prompt->boundary_count; i++) {
        wanted = wanted && prompt->boundaries[i] != boundary;
    }
    if (wanted) {
        prompt->boundaries[prompt->boundary_count++] = boundary;
    }
}

void tn_chat_find_boundaries(tn_chat_prompt *prompt) {
    uint8_t *origins = (uint8_t *)prompt->from_message.data;
    findings found = {0};
    uint8_t current = 0;
    size_t request_end = 0;
    for (size_t at = 0; at < prompt->from_message.length; at++) {
        request_end = origins[at] ? at + 1 : request_end;
        if (origins[at] < ORIGIN_FIRST_MESSAGE) {
            continue;
        }
        if (origins[at] != current) {
            current = origins[at];
            note_message(&found, (current - ORIGIN_FIRST_MESSAGE) % TURN_KINDS, at);
        }
        found.end = at + 1;
        origins[at] = ORIGIN_REQUEST;
    }
    add(prompt, found.opening);
    add(prompt, request_end);
    add(prompt, found.response);
    for (size_t back = 1; back <= TN_MIN(found.count, TN_CHAT_BOUNDARIES); back++) {
        add(prompt, found.latest[(found.count - back) % TN_CHAT_BOUNDARIES]);
    }
}
