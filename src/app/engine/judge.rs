//! The tuned model beside its base, by the exams of `tilegrad eval`: the loss, and the answers.

use super::Engine;
use crate::app::controls::Group;
use crate::app::protocol::{Example, Judgement, Score, Subject};
use crate::app::{Report, Setup};
use crate::data::{Prompt, Question, Sources, Split};
use crate::error::ensure;
use crate::evaluate::{Answering, Exam, Grader, Marks, Scores};
use crate::generate::USUAL_SEQUENCES;
use crate::model::Cost;
use crate::progress::{ends, printable};
use crate::train::HeldOut;
use crate::{DataOptions, Dataset, GenerateOptions, Model, Progress, Result, Tokenizer};

/// Running text and preferences have no right answers. So many of their starts are continued, for the eye alone.
const OPENINGS: u64 = 3;
/// The most tokens in a window of a test file.
const TEST_WINDOW: usize = 1024;

impl Engine {
    pub(super) async fn judge(&mut self, subject: Subject, options: &Setup) -> Result<()> {
        let limit = options.number("limit", Group::Judging)?.unwrap_or(u64::MAX);
        ensure!(limit > 0, Usage, "--limit must be at least 1");
        let max_tokens = options.number("max-tokens", Group::Judging)?.unwrap_or(GenerateOptions::default().max_tokens);
        let answering = Answering {
            options: GenerateOptions { max_tokens, temperature: 0.0, ..GenerateOptions::default() },
            sequences: USUAL_SEQUENCES,
            grader: Grader::new(Some(options.get("extract")).filter(|pattern| !pattern.is_empty()))?,
        };
        let (_, step) = self.load(subject, &Setup::default()).await?;
        let weights = self.run_mut()?.request().model_options.weights;
        let (tuned, tests) = (self.model(subject), options.list("test-data"));
        let HeldOut { data, seq_len, sources, rows_before } =
            if tests.is_empty() { self.held_out()? } else { self.test_data(&tests, tuned)? };
        let has_answers = data.example_count().is_some() && !data.has_pairs() && !sources.is_empty();
        let questions = match has_answers {
            true => sources.examples_to_answer(
                tuned.tokenizer()?,
                rows_before,
                usize::try_from(limit).unwrap_or(usize::MAX),
            )?,
            false => openings(&data, seq_len, tuned.tokenizer()?)?,
        };
        let exams = [Exam::Answers(questions, &answering), Exam::Loss(data.first(limit, seq_len), seq_len)];
        let sit = async |model: &Model, progress: Progress| -> Result<_> {
            Ok([exams[0].sit(model, &progress).await?, exams[1].sit(model, &progress).await?])
        };

        let base = self.find_base(tuned, weights);
        let mut marks = vec![sit(tuned, self.progress_of("Tuned model: ")).await?];
        // One model beside the run's at a time.
        (self.loaded, self.conversation) = (None, None);
        let device = self.device().await?;
        match base.and_then(|base| base.frozen().build_for(&device, Cost::of_many_tokens_decoded)) {
            Ok(base) => marks.push(sit(&base, self.progress_of("Base model: ")).await?),
            Err(error) => self.notice(&format!("there is no base to put beside it: {error}")),
        }
        let of_exam = |exam: usize| Vec::from_iter(marks.iter().map(|marks| &marks[exam]));
        let scores = (usize::from(!has_answers)..2).map(|exam| score(&of_exam(exam))).collect();
        (self.report)(Report::Judgement(Judgement { step, scores, examples: examples(&of_exam(0), has_answers) }));
        Ok(())
    }

    fn held_out(&self) -> Result<HeldOut> {
        let run = self.run.as_ref().expect("a tuned model is a run's");
        let request = run.request();
        let holds_out =
            !request.options.overfit_batch && (request.options.val_fraction > 0.0 || !request.val_data.is_empty());
        ensure!(holds_out, Usage, "the run held no data out, so choose a --test-data");
        match (self.trainer(), run.folder()) {
            (Some(trainer), _) => trainer.held_out(),
            (None, folder) => HeldOut::of(
                &folder.expect("it is not in memory"),
                &self.find_saved(Subject::Latest, Default::default())?,
                &self.progress(),
            ),
        }
    }

    /// It is read as the run read its own.
    fn test_data(&self, paths: &[&str], tuned: &Model) -> Result<HeldOut> {
        let own = self.run.as_ref().expect("a tuned model is a run's").request().data_options.clone();
        let options = DataOptions { shelf: self.shelves.of_test(), progress: self.progress(), ..own };
        let (mut sources, seq_len) =
            (Sources::find(paths, Split::Test, &options)?, tuned.config().context.min(TEST_WINDOW));
        sources.look_for_replies_within(seq_len);
        let data = Dataset::read(&sources, tuned.tokenizer.as_ref())?;
        ensure!(!data.is_empty(), Input, "the test file holds no rows and no text");
        Ok(HeldOut { data, seq_len, sources, rows_before: 0 })
    }
}

/// The prompts of some examples, or the first halves of some windows, each with the rest as its reference.
fn openings(data: &Dataset, seq_len: usize, tokenizer: &Tokenizer) -> Result<Vec<Question>> {
    let opening = |window| {
        let (mut tokens, learned): (Vec<_>, Vec<_>) = data.marked(&window).unzip();
        let reply = data.example_count().and_then(|_| (1..tokens.len()).find(|&index| learned[index]));
        let reference = tokenizer.decode(&tokens.split_off(reply.unwrap_or(tokens.len() / 2)))?;
        Ok(Question { text: tokenizer.decode(&tokens)?, prompt: Prompt { tokens, closing_token: None }, reference })
    };
    data.spread(seq_len, OPENINGS).map(opening).collect()
}

fn score(marks: &[&Marks]) -> Score {
    let percent = |fraction: f64| format!("{:.1}%", 100.0 * fraction);
    let of = |correct, examples, [low, high]: [f64; 2]| {
        format!("{correct} of {examples}; 95% interval {} to {}", percent(low), percent(high))
    };
    let figure = |marks: &&Marks| match marks.scores {
        Scores::Answers { exact_match, correct, examples, interval, f1, cut } => {
            let cut = if cut > 0 { format!("; {cut} cut off at “Longest answer”") } else { String::new() };
            [percent(exact_match), format!("{}; F1 {f1:.3}{cut}", of(correct, examples, interval))]
        }
        Scores::Preferences { accuracy, correct, examples, interval, lead, .. } => {
            [percent(accuracy), format!("{}; lead {lead:.2}", of(correct, examples, interval))]
        }
        Scores::Loss(found) | Scores::Choices { of_right_choices: found, .. } => {
            [format!("{:.4}", found.loss), format!("perplexity {:.2}, on {} tokens", found.perplexity, found.tokens)]
        }
    };
    let name = match marks[0].scores {
        Scores::Answers { .. } => "Exact match",
        Scores::Preferences { .. } => "Chosen reply likelier",
        _ => "Loss (lower is better)",
    };
    let verdict = marks.get(1).map(|base| marks[0].scores.verdict("The tuned model", marks[0].against(base).as_ref()));
    Score { name: name.to_owned(), figures: marks.iter().map(figure).collect(), verdict }
}

fn examples(marks: &[&Marks], are_scored: bool) -> Vec<Example> {
    let shown = |text: &str| ends(&printable(text.trim()));
    let example = |(index, first): (usize, &crate::evaluate::Prediction)| {
        let answers = marks.iter().map(|marks| &marks.predictions[index]);
        let answers = answers.map(|answer| (shown(&answer.prediction), are_scored.then_some(answer.correct))).collect();
        Example { prompt: shown(&first.prompt), reference: shown(&first.reference), answers }
    };
    marks[0].predictions.iter().enumerate().map(example).collect()
}
