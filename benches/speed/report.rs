//! Prints measurements, and turns them into JSON.

use crate::case::Case;
use crate::groups::Group;
use crate::runner::{Measurement, Timing};
use anyhow::Result;
use serde_json::{Map, Value, json};

const MIB: f64 = (1 << 20) as f64;

pub struct Record<'a> {
    pub case: &'a Case,
    pub measured: Result<Measurement>,
}

impl Record<'_> {
    /// Why this crate failed or was wrong on the case, if it did or was.
    pub fn fault(&self) -> Option<String> {
        let fault = match &self.measured {
            Ok(measured) => measured.ours.iter().find_map(|timing| match timing {
                Ok(timing) => timing.wrong.clone(),
                Err(error) => Some(first_line(error)),
            })?,
            Err(error) => first_line(error),
        };
        Some(format!("{}: {fault}", self.case))
    }

    pub fn json(&self, group: &Group, label: &str, tunings: &[String]) -> Value {
        let mut record = json!({"group": group.name, "case": self.case.to_string()});
        if !group.grid && !label.is_empty() {
            record["model"] = label.into();
        }
        let mut results = Map::new();
        match &self.measured {
            Ok(measured) => {
                record["floor"] = rounded(measured.floor);
                record["reads"] = self.case.reads().into();
                for (tuning, timing) in tunings.iter().zip(&measured.ours) {
                    let name = format!("candle-fused {tuning}");
                    results.insert(name.trim_end().to_string(), timing_json(timing));
                }
                let candle = measured.candle.iter();
                results.extend(candle.map(|timing| ("Candle".to_string(), timing_json(timing))));
            }
            Err(error) => {
                let failed = json!({"failed": first_line(error)});
                results.insert("candle-fused".to_string(), failed);
            }
        }
        record["results"] = results.into();
        record
    }

    fn first_timing(&self) -> Option<&Timing> {
        self.measured.as_ref().ok()?.ours[0].as_ref().ok()
    }
}

pub fn rounded(value: f64) -> Value {
    ((value * 100.0).round() / 100.0).into()
}

/// Leaves out any backtrace.
pub fn first_line(error: &anyhow::Error) -> String {
    let text = format!("{error:#}");
    text.lines().next().unwrap_or_default().to_string()
}

fn timing_json(timing: &Result<Timing>) -> Value {
    let timing = match timing {
        Ok(timing) => timing,
        Err(error) => return json!({"failed": first_line(error)}),
    };
    let mut result = json!({"us": rounded(timing.micros)});
    if let Some(bytes) = timing.peak_bytes {
        result["mib"] = rounded(bytes as f64 / MIB);
    }
    if let Some(wrong) = &timing.wrong {
        result["wrong"] = wrong.as_str().into();
    }
    result
}

fn cell(timing: &Result<Timing>, show: impl Fn(&Timing) -> String) -> String {
    match timing {
        Ok(timing) if timing.wrong.is_some() => show(timing) + "!",
        Ok(timing) => show(timing),
        Err(_) => "fail".to_string(),
    }
}

/// Prints a group a line at a time, so that a run cut short leaves what it measured.
pub struct Printer<'a> {
    group: &'a Group,
    /// A grid's columns, each an op and a dtype.
    columns: Vec<&'a Case>,
    cell_width: usize,
}

fn same_column(a: &Case, b: &Case) -> bool {
    (a.op, a.dtype) == (b.op, b.dtype)
}

impl<'a> Printer<'a> {
    pub fn start(group: &'a Group, tunings: usize) -> Self {
        let mut columns: Vec<&Case> = Vec::new();
        for (_, case) in &group.cases {
            if !columns.iter().any(|column| same_column(column, case)) {
                columns.push(case);
            }
        }
        let width = (3 * tunings + 2).max(5);
        if group.grid {
            print!("\n{:<12}", group.name);
            for same_op in columns.chunk_by(|a, b| a.op == b.op) {
                print!("{:>1$}", same_op[0].op.name(), width * same_op.len());
            }
            print!("\n{:<12}", "% of floor");
            for column in &columns {
                print!("{:>width$}", column.dtype.as_str());
            }
            println!();
        } else {
            print!("\n{:<58}{:>9}", group.name, "floor");
            if tunings == 1 {
                println!("{:>11}{:>9}{:>6}", "Candle", "ours", "share");
            } else {
                (0..tunings).for_each(|number| print!("{:>7}", format!("#{number}")));
                println!("  best");
            }
        }
        Self {
            group,
            columns,
            cell_width: width,
        }
    }

    pub fn line(&self, label: &str, records: &[Record]) {
        if self.group.grid {
            print!("{label:<12}");
            for column in &self.columns {
                let record = records.iter().find(|r| same_column(r.case, column));
                let text = record.map(shares).unwrap_or_default();
                print!(" {text:>0$}", self.cell_width - 1);
            }
            println!();
        } else {
            records.iter().for_each(table_line);
        }
    }
}

fn second_read_mark(case: &Case) -> &'static str {
    if case.reads() > 1 { "*" } else { "" }
}

fn shares(record: &Record) -> String {
    let Ok(Measurement { floor, ours, .. }) = &record.measured else {
        return "fail".to_string();
    };
    let share = |timing: &Timing| format!("{:.0}", 100.0 * floor / timing.micros);
    let cells: Vec<_> = ours.iter().map(|timing| cell(timing, share)).collect();
    second_read_mark(record.case).to_string() + &cells.join("/")
}

fn table_line(record: &Record) {
    let name = format!("{}{}", record.case, second_read_mark(record.case));
    let Ok(measured) = &record.measured else {
        return println!("{name:<58}{:>9}", "fail");
    };
    let micros = |timing: &Timing| format!("{:.1}", timing.micros);
    let share = |timing: &Timing| format!("{:.0}%", 100.0 * measured.floor / timing.micros);
    print!("{name:<58}{:>9.1}", measured.floor);
    let [ours] = &measured.ours[..] else {
        let timings = measured.ours.iter();
        timings
            .clone()
            .for_each(|t| print!(" {:>6}", cell(t, micros)));
        let right = (0..).zip(timings).filter_map(|(number, timing)| {
            Some((number, timing.as_ref().ok().filter(|t| t.wrong.is_none())?))
        });
        return match right.min_by(|a, b| a.1.micros.total_cmp(&b.1.micros)) {
            Some((number, best)) => println!("  #{number} {}", share(best)),
            None => println!(),
        };
    };
    let candle = measured.candle.as_ref();
    let time = candle.map_or("-".to_string(), |timing| cell(timing, micros));
    print!(
        " {time:>10} {:>8} {:>5}",
        cell(ours, micros),
        cell(ours, share)
    );
    let mib = |timing: Option<&Timing>| Some(timing?.peak_bytes? as f64 / MIB);
    if let Some(ours) = mib(record.first_timing()) {
        print!("{ours:>9.1} MiB");
    }
    let candle = mib(candle.and_then(|timing| timing.as_ref().ok()));
    match candle.filter(|_| record.case.op.is_linear()) {
        Some(mib) => println!(" (Candle {mib:.0})"),
        None => println!(),
    }
}

/// For records that come in pairs, the second with ten times the rows.
pub fn print_growth(records: &[Record]) {
    for pair in records.windows(2) {
        let (small, large) = (pair[0].case, pair[1].case);
        let paired = small.op == large.op && small.rows() * 10 == large.rows();
        if let (true, Some(a), Some(b)) = (paired, pair[0].first_timing(), pair[1].first_timing()) {
            print!("{small}, rows x10: time x{:.2}", b.micros / a.micros);
            match a.peak_bytes.zip(b.peak_bytes) {
                Some((a, b)) => println!(", memory x{:.2}", b as f64 / a as f64),
                None => println!(),
            }
        }
    }
}

/// The cases that are furthest from their floor, the worst first.
pub fn print_slowest(records: &[Record]) {
    let ratio = |record: &Record| {
        Some(record.first_timing()?.micros / record.measured.as_ref().ok()?.floor)
    };
    let mut ranked: Vec<_> = records
        .iter()
        .filter_map(|it| Some((ratio(it)?, it.case)))
        .collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    println!("\ntime over floor");
    for (ratio, case) in ranked.iter().take(20) {
        println!("{ratio:>8.1}  {case}");
    }
}
