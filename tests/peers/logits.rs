//! For models.py: `logits MODEL TEXT` prints the logits after TEXT, and `logits MODEL --tokens-of FILE` the
//! tokens of a data file, each as JSON.

use tilegrad::{DataOptions, Dataset, Device, Model, block_on};

fn main() -> tilegrad::Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    let model = Model::load(&arguments[1], &Device::cpu()?)?;
    if arguments[2] == "--tokens-of" {
        let data = Dataset::load(&arguments[3..], Some(model.tokenizer()?), &DataOptions::default())?;
        println!("{:?}", data.tokens(0..data.len()).collect::<Vec<_>>());
    } else {
        println!("{:?}", block_on(model.logits(&model.tokenizer()?.encode(&arguments[2])?))?);
    }
    Ok(())
}
