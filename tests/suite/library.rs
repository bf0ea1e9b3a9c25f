//! What the command line does, through the library: conversations, saving and resuming.

use crate::common::{Folder, assert_contains, cpu, options, steps, weights, write_llama};
use tilegrad::{
    DataOptions, Dataset, GenerateOptions, Message, Model, ModelOptions, ResumeOptions, TrainOptions, Trainer,
    WeightType, block_on,
};

fn conversations() -> Vec<[Message; 3]> {
    let turns = |i: usize| {
        [("system", "Count.".to_owned()), ("user", format!("To {i}")), ("assistant", "1 ".repeat(1 + i * i % 19))]
    };
    (0..12).map(|i| turns(i).map(|(role, content)| Message::new(role, content))).collect()
}

/// A base in `llama`, and the conversations in `chat.jsonl`.
fn start() -> Folder {
    let folder = Folder::new();
    write_llama(&folder.path("llama"));
    let line = |messages: &[Message; 3]| {
        let messages =
            messages.each_ref().map(|message| serde_json::json!({ "role": message.role, "content": message.content }));
        format!("{}\n", serde_json::json!({ "messages": messages }))
    };
    folder.write("chat.jsonl", conversations().iter().map(line).collect::<String>());
    folder
}

fn adapted(folder: &Folder, weights: WeightType) -> Model {
    let mut options = ModelOptions::default();
    (options.lora_rank, options.weights) = (Some(2), weights);
    Model::load_with(folder.path("llama").to_str().unwrap(), &cpu(None, 2), &options).unwrap()
}

fn six_steps() -> TrainOptions {
    options(|o| (o.steps, o.lr, o.val_fraction) = (Some(6), Some(1e-2), 0.2))
}

/// Takes the plan, a validation and two steps, and saves.
fn save_early(model: Model, data: Dataset, folder: &Folder) {
    let mut trainer = Trainer::new(model, data, None, six_steps()).unwrap();
    trainer.by_ref().take(4).for_each(|event| _ = event.unwrap());
    block_on(trainer.save(folder.path("run"))).unwrap();
}

#[test]
fn a_saved_trainer_resumes_bit_for_bit_on_the_same_data_alone() {
    for stored_as in [WeightType::F32, WeightType::Q8] {
        let (folder, device) = (start(), cpu(None, 1));
        let data =
            Dataset::from_conversations(&conversations(), adapted(&folder, stored_as).tokenizer().unwrap()).unwrap();
        let mut whole = Trainer::new(adapted(&folder, stored_as), data.clone(), None, six_steps()).unwrap();
        let expected = steps(&mut whole);
        save_early(adapted(&folder, stored_as), data.clone(), &folder);

        let resume = |data: Option<Dataset>| {
            let mut options = ResumeOptions::default();
            options.data = data;
            Trainer::resume(folder.path("run"), &device, options)
        };
        assert_contains(&resume(None).unwrap_err().to_string(), &["in memory", "give that data"]);
        let other = Dataset::from_conversations(&conversations()[1..], whole.model().tokenizer().unwrap()).unwrap();
        assert_contains(&resume(Some(other)).unwrap_err().to_string(), &["the data has changed"]);
        let mut resumed = resume(Some(data)).unwrap();
        assert!(steps(&mut resumed) == expected[2..] && weights(resumed.model()) == weights(whole.model()));

        assert_contains(&block_on(whole.save(folder.path("run"))).unwrap_err().to_string(), &["already holds a run"]);
        assert_contains(&block_on(whole.save(folder.path("llama"))).unwrap_err().to_string(), &["not from a run"]);
        block_on(resumed.save(folder.path("run"))).unwrap();
    }
}

#[test]
#[cfg(unix)]
#[allow(unsafe_code)]
fn a_dropped_trainer_frees_its_run_while_another_thread_starts_a_program() {
    use std::io::{Read, Write};
    use std::os::unix::process::CommandExt;

    let folder = start();
    let model = adapted(&folder, WeightType::F32);
    let data = Dataset::load(&[folder.path("chat.jsonl")], model.tokenizer().ok(), &DataOptions::default()).unwrap();
    let mut trainer = Trainer::new(model, data, None, six_steps()).unwrap();
    block_on(trainer.save(folder.path("run"))).unwrap();

    // The child is held between fork and exec, where it has a copy of every open file.
    let (mut ours, mut theirs) = std::os::unix::net::UnixStream::pair().unwrap();
    let mut program = std::process::Command::new("true");
    // SAFETY: it only writes to and reads from a socket.
    unsafe { program.pre_exec(move || theirs.write_all(&[0]).and_then(|()| theirs.read_exact(&mut [0]))) };
    let starting = std::thread::spawn(move || program.status().unwrap());
    ours.read_exact(&mut [0]).unwrap();

    drop(trainer);
    let resumed = Trainer::resume(folder.path("run"), &cpu(None, 1), ResumeOptions::default());
    ours.write_all(&[0]).unwrap();
    starting.join().unwrap();
    assert_eq!(steps(&mut resumed.unwrap()).len(), 6);
}

#[test]
fn the_library_and_the_command_line_resume_each_others_runs() {
    let folder = start();
    let train = "train --model llama --data chat.jsonl --lora-rank 2 --lr 1e-2 --val-fraction 0.2 --sample-every 0 --device cpu --json";
    let expected = folder.run(&format!("{train} --steps 6")).succeeds().series("step", "loss");

    let model = adapted(&folder, WeightType::F32);
    let data = Dataset::load(&[folder.path("chat.jsonl")], model.tokenizer().ok(), &DataOptions::default()).unwrap();
    let in_memory = Dataset::from_conversations(&conversations(), model.tokenizer().unwrap()).unwrap();
    save_early(model, data, &folder);
    assert_eq!(folder.run("train --resume run --device cpu --json").succeeds().series("step", "loss"), expected[2..]);

    for (run, data) in [("from-files", None), ("from-memory", Some(in_memory))] {
        folder.run(&format!("{train} --steps 3 --out {run}")).succeeds();
        let mut options = ResumeOptions::default();
        (options.steps, options.data) = (Some(6), data);
        let mut resumed = Trainer::resume(folder.path(run), &cpu(None, 2), options).unwrap();
        assert_eq!(steps(&mut resumed).iter().map(|[loss, ..]| *loss).collect::<Vec<_>>(), expected[3..]);
    }
}

#[test]
fn a_conversation_is_laid_out_by_the_models_template_and_answered() {
    let folder = start();
    let messages = [Message::new("system", "Be brief."), Message::new("user", "Hi")];
    let laid_out =
        |ask| adapted(&folder, WeightType::F32).tokenizer().unwrap().apply_chat_template(&messages, ask).unwrap();
    assert_eq!(laid_out(true), "System: Be brief.\nUser: Hi\nAssistant:");
    let template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}";
    folder.write("llama/chat_template.jinja", template);
    assert_eq!(laid_out(false), "<system>Be brief.<user>Hi");

    let (model, mut options) = (adapted(&folder, WeightType::F32), GenerateOptions::default());
    options.max_tokens = 20;
    let reply = |messages: &[Message]| model.chat(messages, &options).unwrap().map(Result::unwrap).collect::<String>();
    assert_eq!(
        reply(&messages),
        model.generate(&laid_out(true), &options).unwrap().map(Result::unwrap).collect::<String>()
    );
    // The context is 300, so the long turn makes way; the system message stays.
    let [system, question] = messages.clone();
    assert_eq!(
        reply(&[system, Message::new("user", "x".repeat(280)), Message::new("assistant", "y"), question]),
        reply(&messages)
    );

    let stranger = Dataset::from_conversations(&[[Message::new("bot", "x")]], model.tokenizer().unwrap());
    assert_contains(&stranger.unwrap_err().to_string(), &["conversation 1", "\"bot\""]);
}

#[test]
fn futures_can_be_sent_to_another_thread() {
    fn elsewhere<T: Send>(future: impl Future<Output = tilegrad::Result<T>> + Send) -> T {
        std::thread::scope(|scope| scope.spawn(|| block_on(future)).join().unwrap().unwrap())
    }
    let mut cpu = tilegrad::DeviceOptions::default();
    cpu.kind = tilegrad::DeviceKind::Cpu;
    let (folder, device) = (Folder::new(), elsewhere(tilegrad::Device::open(&cpu)));
    let mut trainer = crate::common::trainer_on_tales(crate::common::small_model(&device), options(|_| {}));
    assert!(elsewhere(trainer.next_event()).is_some());
    elsewhere(trainer.save(folder.path("run")));
    elsewhere(trainer.model().generate("The", &Default::default()).unwrap().next_text());
    assert!(folder.path("run/latest.safetensors").is_file());
}
