//! The checks of the optimisers, on groups of tensors, as a model's parameters are allocated.

use super::{Known, Suite};
use crate::Result;
use crate::backend::{AdamW, Memory, Muon, Number, PackedMoments, Role, Tensor, Trained};
use tilegrad_native::plain;

const UPDATE: AdamW = AdamW {
    step: 3,
    learning_rate: 0.1,
    beta1: 0.9,
    beta2: 0.95,
    epsilon: 1e-8,
    weight_decay: 0.5,
    gradient_scale: 0.7,
};

impl Suite<'_> {
    pub(super) async fn adamw(&mut self) -> Result<()> {
        let shapes = [(1, 1), (7, 9), (1, 44), (1, 131), (333, 101), (5, 64)];
        let mut group = || self.randoms(shapes, Role::Parameter);
        let (mut values, gradients, mut first, mut second) = (group()?, group()?, group()?, group()?);
        for Known { tensor, values } in &mut second {
            let positive: Vec<_> = values.iter().map(|value| 0.01 + value.abs() as f32).collect();
            self.backend.write(tensor, 0, &positive)?;
            *values = plain::widen(&positive);
        }

        let mut total = self.blank(1, 1)?;
        self.backend.sum_of_squares(&mut total, &mut gradients.iter().map(|gradient| &gradient.tensor))?;
        let squares = gradients.iter().flat_map(|gradient| &gradient.values).map(|g| g * g);
        self.expect("gradient norm", &total, &[squares.sum()]).await?;

        let state = first.iter_mut().zip(&mut second).map(|(first, second)| [&mut first.tensor, &mut second.tensor]);
        self.backend.adamw(&mut trained(&mut values, &gradients, state), &UPDATE)?;
        for (i, &(rows, _)) in shapes.iter().enumerate() {
            let [values, gradient, first, second] = [&values[i], &gradients[i], &first[i], &second[i]];
            let update = UPDATE.decaying(rows > 1);
            let expected = plain::adamw(&update, &values.values, &gradient.values, &first.values, &second.values);
            for (known, expected) in [values, first, second].into_iter().zip(expected) {
                self.expect("adamw", &known.tensor, &expected).await?;
            }
        }
        Ok(())
    }

    /// The first step starts from zeroed moments, and the second from what that has packed.
    pub(super) async fn adamw8(&mut self) -> Result<()> {
        let shapes = [(2, 1), (7, 9), (41, 256), (9, 531), (333, 101)];
        let packed = shapes.map(|(rows, cols)| (rows, PackedMoments::row_words(cols)));
        let mut moments = Memory::allocating(self.backend).group(&packed, Number::F32, Role::Parameter)?;
        for step in [1, 300] {
            let (mut values, gradients) =
                (self.randoms(shapes, Role::Parameter)?, self.randoms(shapes, Role::Parameter)?);
            let (update, mut before) = (AdamW { step, ..UPDATE }, Vec::new());
            for tensor in &moments {
                before.push(self.backend.read_all(tensor).await?);
            }
            let state = moments.iter_mut().map(|moments| [moments]);
            self.backend.adamw8(&mut trained(&mut values, &gradients, state), &update)?;
            for (i, &(_, cols)) in shapes.iter().enumerate() {
                let after = self.backend.read_all(&moments[i]).await?;
                let (expected, codes_missed) =
                    plain::adamw8(&update, &values[i].values, &gradients[i].values, [&before[i], &after], cols);
                self.expect("adamw8", &values[i].tensor, &expected).await?;
                self.record("adamw8", (codes_missed - 1.0).max(0.0));
            }
        }
        Ok(())
    }

    pub(super) async fn muon(&mut self) -> Result<()> {
        let shapes = [(2, 1), (7, 19), (70, 133), (101, 36), (8, 64), (36, 101), (33, 33)];
        let mut group = || self.randoms(shapes, Role::Parameter);
        let (mut values, gradients, mut momenta) = (group()?, group()?, group()?);
        let workspace = self.backend.muon_workspace(&shapes).into_iter().map(|(rows, cols)| self.blank(rows, cols));
        let mut workspace = workspace.collect::<Result<Vec<_>>>()?;
        let update = Muon { learning_rate: 0.5, momentum: 0.9, weight_decay: 0.5, gradient_scale: 0.7 };
        let state = momenta.iter_mut().map(|momentum| [&mut momentum.tensor]);
        self.backend.muon(&mut trained(&mut values, &gradients, state), &mut workspace, &update)?;
        for (i, &(_, cols)) in shapes.iter().enumerate() {
            let expected = plain::muon(&update, &values[i].values, &gradients[i].values, &momenta[i].values, cols);
            for (known, expected) in [&values[i], &momenta[i]].into_iter().zip(expected) {
                self.expect("muon", &known.tensor, &expected).await?;
            }
        }
        Ok(())
    }
}

fn trained<'a, const N: usize>(
    values: &'a mut [Known],
    gradients: &'a [Known],
    state: impl Iterator<Item = [&'a mut Tensor; N]>,
) -> impl Iterator<Item = Trained<'a, N>> {
    values.iter_mut().zip(gradients).zip(state).map(|((Known { tensor: values, .. }, gradient), state)| Trained {
        decays: values.rows() > 1,
        values,
        gradient: &gradient.tensor,
        state,
    })
}
