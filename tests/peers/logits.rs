//! For the checks beside it: `logits MODEL TEXT` prints the logits after TEXT, `logits MODEL --tokens-of FILE` the
//! tokens of a data file, and `logits MODEL --encode FILE` those of a file as one prompt, each as JSON.

use tilegrad::{DataOptions, Dataset, Device, Model, block_on};

fn main() -> tilegrad::Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    let model = Model::load(&arguments[1], &Device::cpu()?)?;
    if arguments[2] == "--tokens-of" {
        let data = Dataset::load(&arguments[3..], Some(model.tokenizer()?), &DataOptions::default())?;
        println!("{:?}", data.tokens(0..data.len()).collect::<Vec<_>>());
    } else if arguments[2] == "--encode" {
        println!("{:?}", model.tokenizer()?.encode(&std::fs::read_to_string(&arguments[3]).expect("a text file"))?);
    } else {
        println!("{:?}", block_on(model.logits(&model.tokenizer()?.encode(&arguments[2])?))?);
    }
    Ok(())
}
