// A kernel's side of native/core/mailbox.h, in the kernel language. Include that header first.
//
// A `Link` has the members `box` and `position`, and two methods: `pause(tries)` waits a little,
// and `notify()` is called after each record.
#pragma once

namespace hs_rpc {

// Counts words while `box` is null, and else writes them, up to `end`.
struct Writer {
    hs_mailbox *box;
    hs_word at, end;

    __device__ void word(hs_word value) {
        if (at == end) return;
        if (box) ((volatile hs_word *)box->words)[at % HS_MAILBOX_WORDS] = value;
        at++;
    }

    __device__ void string(const char *text, unsigned most = ~0u) {
        for (unsigned length = 0; at < end;) {
            hs_word packed = 0;
            for (int byte = 0; byte < 8; byte++, length++) {
                unsigned char next = length < most ? text[length] : 0;
                if (!next) return word(packed);
                packed |= hs_word(next) << 8 * byte;
            }
            word(packed);
        }
    }
};

template <class Link> __device__ Writer reserve(Link link, hs_word words) {
    hs_word start = atomicAdd(&link.box->senders->reserved, words);
    volatile hs_word *consumed = &link.box->consumed;
    for (unsigned tries = 0; start + words - *consumed > HS_MAILBOX_WORDS; tries++)
        link.pause(tries);
    __threadfence_system(); // the host's zeroing comes before our words
    Writer writer = {link.box, start + 1, start + words};
    writer.word(link.position);
    return writer;
}

template <class Link>
__device__ void publish(Link link, Writer writer, hs_word words, hs_word kind) {
    __threadfence_system();
    writer.at = writer.end - words;
    writer.word(hs_word(HS_MAILBOX_MAGIC) << 32 | kind << 16 | words);
    link.notify();
}

__device__ inline bool among(char c, const char *set) {
    while (*set && *set != c)
        set++;
    return *set;
}

__device__ inline unsigned digits(const char *&text) {
    unsigned value = 0;
    for (; *text >= '0' && *text <= '9'; text++)
        value = value < 1u << 20 ? value * 10 + (*text - '0') : value;
    return value;
}

// Reads conversions as rpc/printf.py does, and returns their count. `Arguments` has the methods
// `narrow`, `wide` and `real`, each of which takes the next argument and returns its bits.
template <class Arguments>
__device__ int encode(Writer &writer, const char *format, Arguments &arguments) {
    int count = 0;
    writer.string(format);
    while (*format) {
        if (*format++ != '%') continue;
        const char *c = format;
        while (among(*c, "-+ #0'"))
            c++;
        bool star_width = *c == '*', star_precision = false;
        star_width ? (void)c++ : (void)digits(c);
        unsigned precision = ~0u;
        if (*c == '.') {
            star_precision = *++c == '*';
            star_precision ? (void)c++ : (void)(precision = digits(c));
        }
        bool wide = among(*c, "ljztLq");
        if ((*c == 'h' && among(c[1], "hl")) || (*c == 'l' && c[1] == 'l')) c++;
        if (among(*c, "hljztLq")) c++;
        if (!among(*c, "%aAcdeEfFgGinopsuxX")) continue;
        format = c + 1;
        if (*c == '%') continue;
        count++;
        if (star_width) writer.word(arguments.narrow());
        if (star_precision) writer.word(precision = arguments.narrow());
        if (*c == 's') {
            const char *text = (const char *)arguments.wide();
            writer.string(text ? text : "(null)", precision);
        } else if (among(*c, "aAeEfFgG")) {
            writer.word(arguments.real());
        } else {
            writer.word(among(*c, "np") || (wide && *c != 'c') ? arguments.wide()
                                                               : arguments.narrow());
        }
    }
    return count;
}

// Takes the arguments twice: once to measure them, and once to send them.
template <class Link, class Arguments>
__device__ int print(Link link, hs_rpc_kind kind, const char *format, Arguments &first,
                     Arguments &second) {
    Writer counter = {nullptr, 2, HS_MAILBOX_MOST_WORDS};
    int count = encode(counter, format, first);
    Writer writer = reserve(link, counter.at);
    encode(writer, format, second);
    publish(link, writer, counter.at, kind);
    return count;
}

template <class Link>
__device__ long long call(Link link, unsigned opcode, unsigned count, const long long *arguments) {
    hs_mailbox_senders *senders = link.box->senders;
    unsigned slot = atomicAdd(&senders->next_reply, 1u) % HS_MAILBOX_REPLIES;
    for (unsigned tries = 0; atomicCAS(&senders->reply_taken[slot], 0u, 1u); tries++) {
        slot = (slot + 1) % HS_MAILBOX_REPLIES; // its holder may be waiting for this very call
        link.pause(tries);
    }
    Writer writer = reserve(link, 3 + count);
    writer.word(hs_word(opcode) << 32 | slot);
    for (unsigned i = 0; i < count; i++)
        writer.word(arguments[i]);
    publish(link, writer, 3 + count, HS_RPC_CALL);

    volatile hs_word *ready = &link.box->replies[slot].ready;
    for (unsigned tries = 0; !*ready; tries++)
        link.pause(tries);
    __threadfence_system();
    hs_word result = *(volatile hs_word *)&link.box->replies[slot].value;
    *ready = 0;
    __threadfence_system();
    atomicExch(&senders->reply_taken[slot], 0u);
    return result;
}

} // namespace hs_rpc
