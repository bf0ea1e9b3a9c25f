//! The examples, which `cargo test` builds, and the operations behind the MNIST one.

use crate::common::{Folder, Outcome, assert_contains, cpu, test_data};
use std::process::Command;
use tilegrad::ops::{Matrix, Product};

fn example(name: &str, arguments: &str) -> Command {
    let mut command =
        Command::new(std::path::Path::new(env!("CARGO_BIN_EXE_tilegrad")).with_file_name("examples").join(name));
    command.args(arguments.split_whitespace());
    command
}

fn final_accuracy(command: &mut Command) -> f64 {
    Outcome::of(command.arg("--json")).succeeds().lines().pop().unwrap()["accuracy"].as_f64().unwrap()
}

#[test]
fn offline_the_main_example_trains_the_tiny_preset() {
    let (folder, mut command) = (Folder::new(), example("train_gpt2", "--device cpu"));
    let run = Outcome::of(command.env("HF_HUB_CACHE", folder.path("")).env("HF_HUB_OFFLINE", "1")).succeeds();
    assert_contains(&run.stderr, &["`tiny` preset"]);
    assert_contains(
        &run.stdout,
        &["kernel", "GFLOP/s", "step    0  validation loss 5.", "step  400  validation loss 2.", "sample:"],
    );
}

#[test]
fn with_no_data_the_mnist_example_learns_xor() {
    assert_eq!(final_accuracy(&mut example("mnist", "--epochs 3")), 1.0);
    let folder = Folder::new();
    folder.write("train-images-idx3-ubyte", [0, 0, 8, 3, 255, 255, 255, 255, 0, 0, 0, 28, 0, 0, 0, 28, 1]);
    Outcome::of(example("mnist", "--data").arg(folder.path(""))).fails(1, &["train-images-idx3-ubyte is truncated"]);
}

#[test]
#[ignore = "needs TILEGRAD_TEST_DATA"]
fn the_mnist_example_reaches_96_percent() {
    assert!(final_accuracy(example("mnist", "--data").arg(test_data("mnist"))) >= 0.96);
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn the_examples_run_on_a_gpu() {
    assert_eq!(final_accuracy(&mut example("mnist", "--epochs 2 --batch-size 60 --lr 1.5 --device gpu")), 1.0);
    assert_eq!(
        Outcome::of(&mut example("bfs", ""))
            .succeeds()
            .stdout
            .matches("reached 6, greatest depth 3, sum of depths 9")
            .count(),
        2
    );
}

#[test]
fn operations_check_shapes_and_devices() {
    let (device, other) = (cpu(None, 1), cpu(None, 1));
    let [a, mut c] = [(2, 3), (2, 2)].map(|(rows, cols)| Matrix::zeros(&device, rows, cols).unwrap());
    c.set(Product::with_transpose(&a, &a)).unwrap();
    assert_contains(&c.set(Product::new(&a, &a)).unwrap_err().to_string(), &["2 × 3", "3 × 3"]);
    assert_contains(
        &c.add_scaled(&Matrix::zeros(&other, 2, 2).unwrap(), 1.0).unwrap_err().to_string(),
        &["different devices"],
    );
    assert!(c.write(&[0.0; 3]).is_err() && c.add_rows(&a).is_err());
}
