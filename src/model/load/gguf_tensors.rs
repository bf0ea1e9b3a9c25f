//! How llama.cpp has a model's parameters: their names, the order of their rows, and what is added to them.

use crate::formats::config::{Config, LlamaKind};
use crate::formats::gguf::llama_cpps_score_divisor;
use crate::model::parameters::{Layout, Parameter};

/// Parts of our names, and theirs.
const NAMES: [(&str, &str); 27] = [
    ("transformer.wte", "token_embd"),
    ("transformer.wpe", "position_embd"),
    ("transformer.ln_f", "output_norm"),
    ("transformer.h", "blk"),
    ("lm_head", "output"),
    ("ln_1", "attn_norm"),
    ("attn.c_attn", "attn_qkv"),
    ("attn.c_proj", "attn_output"),
    ("ln_2", "ffn_norm"),
    ("mlp.c_fc", "ffn_up"),
    ("mlp.c_proj", "ffn_down"),
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
];

pub(super) struct GgufTensor {
    pub name: String,
    pub shape: Vec<usize>,
    /// Some architectures turn neighbouring values of a head, where transformers turns value i with i + head_size / 2.
    /// Their queries and keys have the two halves of each head of this size dealt alternately.
    dealt_head: Option<usize>,
    /// The file has `(value + offset) * factor`.
    pub offset: f32,
    pub factor: f32,
}

impl GgufTensor {
    pub fn of(parameter: &Parameter, config: &Config) -> Self {
        let (kind, (rows, cols)) = (config.llama().map(|settings| settings.kind), parameter.shape);
        let own =
            kind.is_some_and(LlamaKind::norms_branches).then_some(("post_attention_layernorm", "post_attention_norm"));
        let name = own
            .into_iter()
            .chain(NAMES)
            .fold(parameter.name.clone(), |name, (ours, theirs)| name.replace(ours, theirs));
        let is_dealt = matches!(kind, Some(LlamaKind::Llama | LlamaKind::SmolLm3))
            && (name.contains(".attn_q.") || name.contains(".attn_k."));
        // llama.cpp has no key for the scale of scores, so the queries' norm makes up the difference.
        let scaled = config.llama().filter(|_| name.contains(".attn_q_norm."));
        Self {
            shape: if parameter.layout == Layout::Vector { vec![cols] } else { vec![rows, cols] },
            dealt_head: is_dealt.then_some(config.head_size),
            offset: kind.filter(|_| name.ends_with("norm.weight")).map_or(0.0, LlamaKind::norm_offset),
            factor: scaled.map_or(1.0, |settings| {
                (llama_cpps_score_divisor(config, settings.kind) / settings.score_divisor).sqrt() as f32
            }),
            name,
        }
    }

    /// So many neighbouring rows are ordered among themselves.
    pub fn rows_together(&self) -> usize {
        self.dealt_head.unwrap_or(1)
    }

    /// Puts whole heads, of rows of `row_len` items, in the file's order or else `back` in ours. A row is whole blocks,
    /// so the items may be bytes.
    pub fn reorder<T: Copy>(&self, rows: &mut [T], row_len: usize, back: bool) {
        let Some(size) = self.dealt_head else { return };
        for head in rows.chunks_mut(size * row_len) {
            let before = head.to_vec();
            for (theirs, ours) in (0..size).map(|row| (row, row % 2 * (size / 2) + row / 2)) {
                let (to, from) = if back { (ours, theirs) } else { (theirs, ours) };
                head[to * row_len..][..row_len].copy_from_slice(&before[from * row_len..][..row_len]);
            }
        }
    }
}
