HANDWRITTEN = b"""// .entry decoy { call vprintf; }\r
.version 6.0\r
.target sm_52\r
.address_size 64\r
.extern .func (.param .b32 r) vprintf(.param .b64 f, .param .b64 a);
.global .b8 text[4] = {104, 105, 10, 0};
.visible .entry hello {
    .reg .b64 p;
    cvta.global.u64 p, text;
    { .param .b64 f; .param .b64 a; .param .b32 r;
      st.param.b64 [f], p; st.param.b64 [a], 0;
      call (r), vprintf, (f, a); }
    ret;
}
.visible .entry quiet() { /* call vprintf; */ ret; }
"""
