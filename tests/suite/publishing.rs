//! What goes along with an export: the model card, and the Modelfile.

use crate::common::{Folder, assert_contains, chat_model, pairs, write_records};

fn tuned() -> (Folder, Vec<f64>) {
    let folder = chat_model();
    write_records(&folder, "private/my`data.jsonl", &pairs(&["a", "b", "c", "d"]));
    let train = "train --model model --data private/my`data.jsonl --val-fraction 0.5 --lora-rank 2 --lr 0.01 --steps 2 --device cpu --json --out run";
    let losses = folder.run_with(train, &["--system", "Be brief.\n```\n# <b>"]).succeeds().series("eval", "loss");
    (folder, losses)
}

#[test]
fn a_folder_has_a_card_with_no_path_in_it() {
    let (folder, losses) = tuned();
    for (format, library) in [("hf", "transformers"), ("peft", "peft")] {
        folder.run(&format!("export --model run --format {format} --out {format}")).succeeds();
        let card = folder.read_text(&format!("{format}/README.md"));
        let results = [
            format!("| Before training | 0 | {:.4} |", losses[0]),
            format!("| These weights | 2 | {:.4} |", losses[1]),
        ];
        assert_contains(
            &card,
            &[&format!("library_name: {library}"), "base is `model`", "`` my`data.jsonl ``", &results[0], &results[1]],
        );
        assert!(
            !card.contains("private")
                && !card.contains(folder.path("").to_str().unwrap())
                && !card.contains("base_model"),
            "{card}"
        );

        // Its settings train the same again.
        let (_, toml) = card.split_once("```toml\n").unwrap();
        folder.write("private/card.toml", toml.split_once("\n```\n").unwrap().0);
        let again = folder.run("train --config private/card.toml --device cpu --json").succeeds();
        assert_eq!(again.series("eval", "loss"), losses);
        // It stops at the end token, and at the one that closes a turn.
        let generation: serde_json::Value =
            serde_json::from_slice(&folder.read(&format!("{format}/generation_config.json"))).unwrap();
        assert_eq!(generation["eos_token_id"].as_array().unwrap().len(), 2);
    }
}

#[test]
fn a_gguf_file_has_its_name_and_a_modelfile() {
    let (folder, _) = tuned();
    folder.run("export --model run --format gguf --out out/keeper.gguf").succeeds();
    let name = [&b"general.name"[..], &8u32.to_le_bytes(), &6u64.to_le_bytes(), b"keeper"].concat();
    assert!(folder.read("out/keeper.gguf").windows(name.len()).any(|bytes| bytes == name));
    let expected = r#"FROM ./keeper.gguf
TEMPLATE """{{ if .System }}{{ "<system>" }}{{ .System }}{{ "<|im_end|><user>" }}
{{- else }}{{ "<user>" }}{{ end }}
{{- range .Messages }}
{{- if eq .Role "user" }}{{ .Content }}
{{- else if eq .Role "assistant" }}{{ "<|im_end|><assistant>" }}{{ .Content }}{{ "<|im_end|><user>" }}{{ end }}
{{- end }}{{ "<|im_end|><assistant>" }}"""
SYSTEM """Be brief.
```
# <b>"""
PARAMETER stop """</s>"""
PARAMETER stop """<|im_end|>"""
"#;
    assert_contains(&folder.read_text("out/Modelfile"), &[expected]);

    folder.run("export --model model --format gguf --out out/base.gguf").succeeds();
    assert_contains(&folder.read_text("out/base.Modelfile"), &["FROM ./base.gguf", "<|im_end|>\"\"\""]);
    assert_contains(&folder.read_text("out/Modelfile"), &[expected]);
}

#[test]
fn what_a_user_has_written_or_edited_stays() {
    let (folder, _) = tuned();
    let export =
        |model: &str| folder.run(&format!("export --model {model} --format hf --out hf --overwrite")).succeeds();
    export("model");
    export("run");
    let edited = folder.read_text("hf/README.md").replace("## Results", "## My results");
    assert_contains(&edited, &["My results"]);
    folder.write("hf/README.md", &edited);
    assert_contains(&export("model").stderr, &["README.md is yours"]);
    assert_eq!(folder.read_text("hf/README.md"), edited);

    folder.write("Modelfile", "FROM ./a.gguf\n");
    folder.run("export --model run --format gguf --out a.gguf").succeeds();
    assert!(folder.read("Modelfile") == b"FROM ./a.gguf\n" && folder.path("a.Modelfile").is_file());
}
