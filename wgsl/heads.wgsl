// Reads and writes values 4 * `quad` to 4 * `quad` + 3 of the head at `start`: as one vector, if heads are whole ones.
#set QUADS = (HEAD + 3) // 4

const HEAD = {{ HEAD }}u;
const QUADS = {{ QUADS }}u;
alias Stored = {{ "f32" if HEAD % 4 else "vec4f" }};

#macro load(buffer, start)
#if HEAD % 4
vec4f({% for lane in range(4) %}select(0.0, {{ buffer }}[{{ start }} + min(4u * quad + {{ lane }}u, HEAD - 1u)], 4u * quad + {{ lane }}u < HEAD), {% endfor %})
#else
{{ buffer }}[({{ start }}) / 4u + quad]
#endif
#endmacro
#macro store(buffer, start, value)
#if HEAD % 4
#for lane in range(4)
        if 4u * quad + {{ lane }}u < HEAD { {{ buffer }}[{{ start }} + 4u * quad + {{ lane }}u] = ({{ value }})[{{ lane }}]; }
#endfor
#else
        {{ buffer }}[({{ start }}) / 4u + quad] = {{ value }};
#endif
#endmacro
