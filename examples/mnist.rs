//! A 784-50-10 sigmoid network, trained with plain SGD, from the public operations alone.
//!
//!     cargo run --release --example mnist -- --data FOLDER

use clap::Parser;
use rand::{Rng, SeedableRng, seq::SliceRandom};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Instant;
use tilegrad::ops::{Activation::Sigmoid, Matrix, Product};
use tilegrad::{Device, DeviceKind, DeviceOptions, block_on};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const HIDDEN: usize = 50;
const CLASSES: usize = 10;

#[derive(Parser)]
#[command(about = "Trains a 784-50-10 sigmoid network on MNIST")]
struct Arguments {
    /// The folder of MNIST's four IDX files, gzipped or not (default: learn XOR)
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    #[arg(long, default_value_t = 32)]
    batch_size: usize,
    #[arg(long, default_value_t = 10)]
    epochs: usize,
    /// The learning rate (default: 0.07 times the root of the batch size, up to 1)
    #[arg(long)]
    lr: Option<f32>,
    #[arg(long, default_value_t = 1)]
    threads: usize,
    #[arg(long, default_value = "cpu")]
    device: DeviceKind,
    /// Print one JSON object for each epoch
    #[arg(long)]
    json: bool,
}

/// Images of `width` bytes, and a label for each.
struct Samples {
    images: Vec<u8>,
    labels: Vec<u8>,
    width: usize,
}

/// The bytes after the header of an IDX file of `rank` dimensions.
fn read_idx(folder: &Path, name: &str, rank: usize) -> Result<Vec<u8>> {
    let plain = format!("{name}-idx{rank}-ubyte");
    let mut paths =
        [format!("{plain}.gz"), plain.replace("-idx", ".idx"), plain.clone()].map(|name| folder.join(name)).into_iter();
    let path = paths.rfind(|path| path.is_file()).ok_or(format!("{} has no {plain}", folder.display()))?;
    let (stored, mut bytes) = (std::fs::read(&path)?, Vec::new());
    let input: Box<dyn Read> = if stored.starts_with(&[0x1f, 0x8b]) {
        Box::new(flate2::read::GzDecoder::new(&stored[..]))
    } else {
        Box::new(&stored[..])
    };
    input.take(1 << 30).read_to_end(&mut bytes).map_err(|cause| format!("{}: {cause}", path.display()))?;
    let body = bytes.split_off(bytes.len().min(4 + 4 * rank));
    let header: Vec<_> = bytes.as_chunks().0.iter().map(|&word| u128::from(u32::from_be_bytes(word))).collect();
    let is_whole = header.len() == 1 + rank
        && header[0] == 0x800 + rank as u128
        && header[1..].iter().product::<u128>() == body.len() as u128;
    if is_whole {
        Ok(body)
    } else {
        Err(format!("{} is truncated, or not an IDX file of at most 1 GiB", path.display()).into())
    }
}

fn read_samples(folder: &Path, set: &str) -> Result<Samples> {
    let (images, labels) =
        (read_idx(folder, &format!("{set}-images"), 3)?, read_idx(folder, &format!("{set}-labels"), 1)?);
    let are_digits = !labels.is_empty() && images.len() == 784 * labels.len() && labels.iter().all(|&label| label < 10);
    if are_digits {
        Ok(Samples { images, labels, width: 784 })
    } else {
        Err(format!("the {set} files are not 28 × 28 images with a digit each").into())
    }
}

/// Weights [outputs, inputs], and a bias [1, outputs].
struct Layer(Matrix, Matrix);

impl Layer {
    fn new(device: &Device, inputs: usize, outputs: usize, random: &mut impl Rng) -> Result<Self> {
        let bound = 2.0 / (inputs as f32).sqrt();
        let weights: Vec<_> = (0..outputs * inputs).map(|_| random.random_range(-bound..bound)).collect();
        Ok(Self(Matrix::from_values(device, outputs, inputs, &weights)?, Matrix::zeros(device, 1, outputs)?))
    }

    fn of<'a>(&'a self, x: &'a Matrix) -> Product<'a> {
        Product::with_transpose(x, &self.0).bias(&self.1)
    }

    /// `step` is how each output should move: minus the rate times its gradient.
    fn descend(&mut self, step: &Matrix, x: &Matrix) -> tilegrad::Result<()> {
        self.0.add(Product::of_transpose(step, x))?;
        self.1.add_rows(step)
    }
}

/// Everything that a batch needs, allocated once.
struct Batch {
    values: Vec<f32>,
    matrices: [Matrix; 6],
}

impl Batch {
    fn new(device: &Device, size: usize, width: usize) -> Result<Self> {
        let [x, sums, hidden, outputs, hidden_step, output_step] =
            [width, HIDDEN, HIDDEN, CLASSES, HIDDEN, CLASSES].map(|cols| Matrix::zeros(device, size, cols));
        Ok(Self {
            matrices: [x?, sums?, hidden?, outputs?, hidden_step?, output_step?],
            values: vec![0.0; size * width.max(CLASSES)],
        })
    }

    fn forward(&mut self, layers: &[Layer; 2], samples: &Samples, chosen: &[usize]) -> tilegrad::Result<()> {
        let ([x, sums, hidden, outputs, ..], pixels) =
            (&mut self.matrices, &mut self.values[..chosen.len() * samples.width]);
        for (row, index) in pixels.chunks_mut(samples.width).zip(chosen) {
            row.iter_mut()
                .zip(&samples.images[index * samples.width..])
                .for_each(|(value, &pixel)| *value = f32::from(pixel) * (1.0 / 255.0));
        }
        x.write(pixels)?;
        hidden.set(layers[0].of(x).activation_keeping(Sigmoid, sums))?;
        outputs.set(layers[1].of(hidden).activation(Sigmoid))
    }

    /// With cross-entropy on sigmoid outputs, the gradient before the sigmoid is just output - target.
    fn backward(
        &mut self,
        layers: &mut [Layer; 2],
        samples: &Samples,
        chosen: &[usize],
        rate: f32,
    ) -> tilegrad::Result<()> {
        let ([x, sums, hidden, outputs, hidden_step, output_step], targets) =
            (&mut self.matrices, &mut self.values[..chosen.len() * CLASSES]);
        targets.fill(0.0);
        targets
            .chunks_mut(CLASSES)
            .zip(chosen)
            .for_each(|(row, &index)| row[usize::from(samples.labels[index])] = rate);
        output_step.write(targets)?;
        output_step.add_scaled(outputs, -rate)?;
        hidden_step.set(Product::new(output_step, &layers[1].0).slope(Sigmoid, sums))?;
        layers[1].descend(output_step, hidden)?;
        layers[0].descend(hidden_step, x)
    }

    fn accuracy(&mut self, layers: &[Layer; 2], samples: &Samples, all: &[usize]) -> Result<f64> {
        self.forward(layers, samples, all)?;
        let outputs = &mut self.values[..all.len() * CLASSES];
        block_on(self.matrices[3].read(outputs))?;
        let is_right = |&(row, &label): &(&[f32], &u8)| {
            (0..CLASSES).all(|other| other == usize::from(label) || row[other] < row[usize::from(label)])
        };
        Ok(outputs.chunks(CLASSES).zip(&samples.labels).filter(is_right).count() as f64 / all.len() as f64)
    }
}

fn train(arguments: Arguments) -> Result<()> {
    let xor = |copies| Samples {
        images: [0, 0, 0, 255, 255, 0, 255, 255].repeat(copies),
        labels: [0, 1, 1, 0].repeat(copies),
        width: 2,
    };
    let (training, test) = match &arguments.data {
        Some(folder) => (read_samples(folder, "train")?, read_samples(folder, "t10k")?),
        None => {
            eprintln!(
                "With no --data this learns XOR. MNIST is at https://yann.lecun.com/exdb/mnist/ and its mirrors."
            );
            (xor(15_000), xor(1))
        }
    };
    let (count, width, size) = (training.labels.len(), training.width, arguments.batch_size.min(training.labels.len()));
    let rate = arguments.lr.unwrap_or((0.07 * (size as f32).sqrt()).min(1.0)) / size as f32;
    let mut options = DeviceOptions::default();
    (options.kind, options.threads) = (arguments.device, Some(arguments.threads));
    let (device, random) = (block_on(Device::open(&options))?, &mut rand_pcg::Pcg64Mcg::seed_from_u64(1));
    let mut layers = [Layer::new(&device, width, HIDDEN, random)?, Layer::new(&device, HIDDEN, CLASSES, random)?];
    let (mut batch, mut test_batch) =
        (Batch::new(&device, size, width)?, Batch::new(&device, test.labels.len(), width)?);
    let (mut order, all): (Vec<_>, Vec<_>) = ((0..count).collect(), (0..test.labels.len()).collect());
    // Two products for the first layer, and three for the second.
    let gflop = 2e-9 * (count * HIDDEN * (2 * width + 3 * CLASSES)) as f64;
    let floor = device.peak_gflops().map_or(String::new(), |peak| format!(" (arithmetic floor {:.3} s)", gflop / peak));

    for epoch in 1..=arguments.epochs {
        let start = Instant::now();
        order.shuffle(random);
        device.run(|| {
            order.chunks_exact(size).try_for_each(|chosen| {
                batch.forward(&layers, &training, chosen)?;
                batch.backward(&mut layers, &training, chosen, rate)
            })
        })?;
        block_on(layers[1].1.read(&mut [0.0; CLASSES]))?; // a GPU has only now finished
        let (seconds, accuracy) = (start.elapsed().as_secs_f64(), test_batch.accuracy(&layers, &test, &all)?);
        match arguments.json {
            true => println!(r#"{{"epoch":{epoch},"seconds":{seconds},"accuracy":{accuracy}}}"#),
            false => println!("epoch {epoch:2}: {:.2}% right, {seconds:.3} s{floor}", 100.0 * accuracy),
        }
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    u8::from(train(Arguments::parse()).inspect_err(|error| eprintln!("error: {error}")).is_err()).into()
}
