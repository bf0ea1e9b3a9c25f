//! Data made ready to judge a model by, and what the model makes of it.

use super::statistics::Share;
use super::{Difference, Evaluation, Grader, TIE};
use crate::data::{MultipleChoice, Question};
use crate::generate::Reply;
use crate::{Dataset, FinishReason, GenerateOptions, Model, Progress, Result};
use serde::Serialize;

pub(crate) enum Exam<'a> {
    /// With the tokens in a window.
    Loss(Dataset, usize),
    Answers(Vec<Question>, &'a Answering),
    /// With an example for each choice.
    Choices(Vec<MultipleChoice>, Dataset),
}

pub(crate) struct Answering {
    pub options: GenerateOptions,
    /// Decoded at once.
    pub sequences: usize,
    pub grader: Grader,
}

#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum Scores {
    Loss(Evaluation),
    Preferences {
        /// The share of pairs whose chosen reply is the likelier.
        accuracy: f64,
        correct: usize,
        examples: usize,
        interval: [f64; 2],
        /// The mean log-probability of a chosen reply, less that of a rejected one.
        lead: f64,
        #[serde(flatten)]
        of_chosen: Evaluation,
    },
    Answers {
        exact_match: f64,
        correct: usize,
        examples: usize,
        interval: [f64; 2],
        f1: f64,
        /// Answers that reached the most tokens.
        cut: usize,
    },
    Choices {
        acc: f64,
        acc_stderr: Option<f64>,
        acc_norm: f64,
        acc_norm_stderr: Option<f64>,
        correct: usize,
        examples: usize,
        /// Of `acc`.
        interval: [f64; 2],
        #[serde(flatten)]
        of_right_choices: Evaluation,
    },
}

#[derive(Serialize)]
pub(crate) struct Prediction {
    pub prompt: String,
    pub reference: String,
    pub prediction: String,
    pub correct: bool,
    #[serde(flatten)]
    details: Details,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Details {
    Answer { f1: f64, finish_reason: FinishReason },
    Choice { correct_norm: bool, log_likelihoods: Vec<f64> },
}

pub(crate) struct Marks {
    pub scores: Scores,
    /// For each example, unless it is only a loss.
    pub predictions: Vec<Prediction>,
    /// Otherwise, the sum for each example or window; for a pair, minus its lead.
    pub losses: Vec<f64>,
}

impl Exam<'_> {
    pub async fn sit(&self, model: &Model, progress: &Progress) -> Result<Marks> {
        let mut losses = Vec::new();
        let (scores, predictions) = match self {
            Self::Loss(data, seq_len) if data.has_pairs() => {
                let (of_chosen, leads) =
                    (model.evaluate(data, *seq_len, progress).await?, model.leads(data, *seq_len, progress).await?);
                let share @ Share { right: correct, of: examples } = Share::of(leads.iter().map(|&lead| lead > TIE));
                let (accuracy, interval, lead) =
                    (share.fraction(), share.interval(), leads.iter().sum::<f64>() / examples as f64);
                losses.extend(leads.iter().map(|lead| if lead.abs() > TIE { -lead } else { 0.0 }));
                (Scores::Preferences { accuracy, correct, examples, interval, lead, of_chosen }, Vec::new())
            }
            Self::Loss(data, seq_len) => {
                (Scores::Loss(model.evaluate_each(data, *seq_len, progress, Some(&mut losses)).await?), Vec::new())
            }
            Self::Answers(questions, answering) => answer(model, questions, answering, progress).await?,
            Self::Choices(questions, examples) => choose(model, questions, examples, progress).await?,
        };
        Ok(Marks { scores, predictions, losses })
    }

    /// Whether another model's exam has the same examples, so that the two can be compared one by one.
    pub fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            // An example's summed loss is of the same reply under any tokenizer. A window's is not.
            (Self::Loss(own, own_len), Self::Loss(other, other_len)) => match own.example_count() {
                Some(count) => Some(count) == other.example_count(),
                None => (own.fingerprint(), own_len) == (other.fingerprint(), other_len),
            },
            (Self::Answers(own, _), Self::Answers(other, _)) => {
                own.iter().map(|question| &question.text).eq(other.iter().map(|question| &question.text))
            }
            (Self::Choices(own, _), Self::Choices(other, _)) => {
                own.iter().map(|question| &question.context).eq(other.iter().map(|question| &question.context))
            }
            _ => false,
        }
    }
}

impl Scores {
    /// Says how the model of this `name` compares with another.
    pub fn verdict(&self, name: &str, difference: Option<&Difference>) -> String {
        let Some(&Difference { better, worse, p_value, significant }) = difference else {
            return "The two cut the data into different tokens or windows, so their losses cannot be compared."
                .to_owned();
        };
        let what = match self {
            Self::Loss(_) => "examples or windows",
            Self::Preferences { .. } => "pairs",
            _ => "examples",
        };
        let chance = if significant { "is unlikely to be chance" } else { "could be chance" };
        let p_value = if p_value < 0.001 { "p < 0.001".to_owned() } else { format!("p = {p_value:.3}") };
        format!("{name} does better on {better} {what}, and worse on {worse}. That {chance} ({p_value}).")
    }
}

impl Marks {
    /// For exams that are alike. `None` if a context has left the two with different examples after all.
    pub fn against(&self, other: &Self) -> Option<Difference> {
        let by_answer =
            self.predictions.iter().zip(&other.predictions).map(|(own, other)| own.correct.cmp(&other.correct));
        let by_loss = self.losses.iter().zip(&other.losses).map(|(own, other)| other.total_cmp(own));
        (self.losses.len() == other.losses.len()).then(|| Difference::of(by_answer.chain(by_loss)))
    }
}

async fn answer(
    model: &Model,
    questions: &[Question],
    Answering { options, sequences, grader }: &Answering,
    progress: &Progress,
) -> Result<(Scores, Vec<Prediction>)> {
    let (prompts, mut predictions, mut f1, mut cut) =
        (Vec::from_iter(questions.iter().map(|question| &question.prompt)), Vec::<Prediction>::new(), 0.0, 0);
    let mark = |reply: Reply| {
        let Question { text, reference, .. } = &questions[predictions.len()];
        let grade = grader.grade(&reply.text, reference);
        (f1, cut) = (f1 + grade.f1, cut + usize::from(reply.finish_reason == FinishReason::Length));
        predictions.push(Prediction {
            prompt: text.clone(),
            reference: reference.clone(),
            prediction: reply.text,
            correct: grade.is_exact,
            details: Details::Answer { f1: grade.f1, finish_reason: reply.finish_reason },
        });
        Ok(())
    };
    model.generate_many(&prompts, (options, *sequences), progress, mark).await?;
    let unmatched = questions.iter().filter(|question| grader.answer_in(&question.reference).is_none()).count();
    if unmatched > 0 {
        let all = questions.len();
        progress.notice(&format!("--extract finds nothing in {unmatched} of {all} references, so those count whole."));
    }
    let share @ Share { right: correct, of: examples } = Share::of(predictions.iter().map(|one| one.correct));
    let (exact_match, interval, f1) = (share.fraction(), share.interval(), f1 / examples as f64);
    Ok((Scores::Answers { exact_match, correct, examples, interval, f1, cut }, predictions))
}

async fn choose(
    model: &Model,
    questions: &[MultipleChoice],
    examples: &Dataset,
    progress: &Progress,
) -> Result<(Scores, Vec<Prediction>)> {
    let (chosen, of_right_choices) = model.choose(questions, examples, progress).await?;
    let pairs = || questions.iter().zip(&chosen);
    let plain = Share::of(pairs().map(|(question, chosen)| chosen.likeliest == question.answer));
    let by_length = Share::of(pairs().map(|(question, chosen)| chosen.likeliest_by_length == question.answer));
    let predictions = pairs().map(|(MultipleChoice { context, choices, answer, .. }, chosen)| Prediction {
        prompt: context.clone(),
        reference: choices[*answer].clone(),
        prediction: choices[chosen.likeliest].clone(),
        correct: chosen.likeliest == *answer,
        details: Details::Choice {
            correct_norm: chosen.likeliest_by_length == *answer,
            log_likelihoods: chosen.log_likelihoods.clone(),
        },
    });
    let scores = Scores::Choices {
        acc: plain.fraction(),
        acc_stderr: plain.standard_error(),
        acc_norm: by_length.fraction(),
        acc_norm_stderr: by_length.standard_error(),
        correct: plain.right,
        examples: plain.of,
        interval: plain.interval(),
        of_right_choices,
    };
    Ok((scores, predictions.collect()))
}
