// Reads and writes values 4 * `quad` to 4 * `quad` + 3 of the head at `start`: as one vector, if heads are ALIGNED to
// those. A head has `args.head` values, in `args.quads` fours.

alias Stored = {{ "vec4f" if ALIGNED else "f32" }};

#macro load(buffer, start)
#if ALIGNED
{{ buffer }}[({{ start }}) / 4u + quad]
#else
vec4f({% for lane in range(4) %}select(0.0, {{ buffer }}[{{ start }} + min(4u * quad + {{ lane }}u, args.head - 1u)], 4u * quad + {{ lane }}u < args.head), {% endfor %})
#endif
#endmacro
#macro store(buffer, start, value)
#if ALIGNED
        {{ buffer }}[({{ start }}) / 4u + quad] = {{ value }};
#else
#for lane in range(4)
        if 4u * quad + {{ lane }}u < args.head { {{ buffer }}[{{ start }} + 4u * quad + {{ lane }}u] = ({{ value }})[{{ lane }}]; }
#endfor
#endif
#endmacro
