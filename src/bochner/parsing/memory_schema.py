"""Inferring the complete schema of a source that is not ingested, such as the frame given to `fit`."""

from dataclasses import replace
from functools import reduce

from bochner.data.options import IngestOptions, ReadOptions
from bochner.data.schema import Schema
from bochner.parsing.inference import SchemaInference
from bochner.parsing.parser import Parser
from bochner.parsing.profiles import merge_profiles
from bochner.parsing.vocabulary import Vocabulary
from bochner.readers.source import Source


def infer_complete_schema(source: Source, options: IngestOptions) -> tuple[Schema, list[str], list[str]]:
    """The schema with its categories and date order, notes on omitted columns, and notes on merged spellings."""
    inference, profiles = SchemaInference([source], options), {}
    if not inference.is_sample_complete and inference.inferred_names:
        profiler = inference.create_profiler(source, inference.inferred_names)
        profiles = reduce(merge_profiles, map(profiler, source.iter_partitions()))
    schema, notes = inference.build_schema(profiles)
    parser, vocabulary = Parser.from_source(source, schema, ReadOptions(), targets=False), Vocabulary(schema)
    for piece in source.iter_partitions() if schema.category_sizes else ():
        vocabulary.add(parser(piece).categories)
    return replace(vocabulary.build_schema(), ids=()), notes, vocabulary.get_notes()
