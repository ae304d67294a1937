"""An XMP packet (ISO 16684-1), edited in place so that all other content is preserved."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence

from lxml import etree

type Element = etree._Element
type Struct = Mapping[str, str | Struct]

NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "digiKam": "http://www.digikam.org/ns/1.0/",
    "mwg-rs": "http://www.metadataworkinggroup.com/schemas/regions/",
    "stArea": "http://ns.adobe.com/xmp/sType/Area#",
    "stDim": "http://ns.adobe.com/xap/1.0/sType/Dimensions#",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "xmpNote": "http://ns.adobe.com/xmp/note/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "exifEX": "http://cipa.jp/exif/1.0/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "MicrosoftPhoto": "http://ns.microsoft.com/photo/1.0/",
    "crs": "http://ns.adobe.com/camera-raw-settings/1.0/",
    "darktable": "http://darktable.sf.net/",
    "fieldmark": "urn:fieldmark:xmp:1/",
}
# The array type of each property that `set_values` writes as one.
ARRAY_TYPES = {
    **dict.fromkeys(["dc:title", "dc:description", "dc:rights", "exif:UserComment"], "rdf:Alt"),
    **dict.fromkeys(["dc:creator", "exif:ISOSpeedRatings"], "rdf:Seq"),
    **dict.fromkeys(["photoshop:SupplementalCategories", "Iptc4xmpCore:SubjectCode"], "rdf:Bag"),
}
EMPTY_PACKET = f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="fieldmark">
 <rdf:RDF xmlns:rdf="{NAMESPACES["rdf"]}">
  <rdf:Description rdf:about=""/>
 </rdf:RDF>
</x:xmpmeta>
<?xpacket end="w"?>""".encode()

_INVALID_XML_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_XML_NAMESPACE = "http://www.w3.org/XML/1998/namespace"
_LANGUAGE, _TOOLKIT = f"{{{_XML_NAMESPACE}}}lang", "{adobe:ns:meta/}xmptk"


class XmpError(ValueError):
    """A packet cannot be changed safely."""


class Packet:
    """A parsed packet. Callers use the prefixes of `NAMESPACES`, whichever the packet uses."""

    def __init__(self, content: bytes = EMPTY_PACKET) -> None:
        parser = etree.XMLParser(resolve_entities=False, load_dtd=False, no_network=True)
        try:
            self._root = etree.fromstring(content, parser)
        except etree.XMLSyntaxError as error:
            raise XmpError("it is not well-formed XML") from error
        if self._root.getroottree().docinfo.doctype:
            raise XmpError("it declares a document type, which XMP does not allow")
        self._has_declaration = content.removeprefix(b"\xef\xbb\xbf").startswith(b"<?xml")
        if (rdf := next(self._root.iter(_expand_name("rdf:RDF")), None)) is None:
            raise XmpError("it contains no XMP")
        self._descriptions = rdf.findall("rdf:Description", NAMESPACES) or [
            etree.SubElement(rdf, _expand_name("rdf:Description"), {_expand_name("rdf:about"): ""})
        ]

    def __bytes__(self) -> bytes:
        tree = self._root.getroottree()
        return etree.tostring(tree, encoding="UTF-8", xml_declaration=self._has_declaration) + b"\n"

    def find(self, name: str) -> Element | None:
        """Return a top-level property, or None. One that is an attribute becomes an element."""
        for description in self._descriptions:
            if (value := description.attrib.pop(_expand_name(name), None)) is not None:
                add_element(description, name, value)
            if (element := description.find(name, NAMESPACES)) is not None:
                return element
        return None

    def find_or_add(self, name: str) -> Element:
        """Return a top-level property, which is added empty if it is missing."""
        element = self.find(name)
        return add_element(self._descriptions[0], name) if element is None else element

    def has_toolkit(self) -> bool:
        """Return whether the packet names the library that wrote it."""
        return _TOOLKIT in self._root.attrib

    def set_toolkit(self) -> None:
        """Name fieldmark as the library that wrote the packet."""
        self._root.set(_TOOLKIT, "fieldmark")

    def has_only(self, *names: str) -> bool:
        """Return whether every top-level property is one of `names`."""
        tags = set(map(_expand_name, names))
        return all(element.tag in tags for element in self._iter_properties())

    def add_missing(self, other: Packet) -> None:
        """Copy each top-level property of `other` that this packet lacks."""
        description = self._descriptions[0]
        present = {element.tag for element in self._iter_properties()}
        namespaces: dict[str | None, str] = {}
        for element in other._iter_properties():
            if element.tag not in present:
                present.add(element.tag)
                description.append(duplicate := copy.deepcopy(element))
                namespaces = duplicate.nsmap | namespaces
        # Declare each namespace once, on the description.
        shared = {key: uri for key, uri in namespaces.items() if key not in description.nsmap}
        etree.cleanup_namespaces(description, {key: uri for key, uri in shared.items() if key})
        etree.indent(description, " ", level=len(list(description.iterancestors())))

    def get_values(self, name: str) -> list[str]:
        """Return the non-blank items of an array property, or the value of a simple one."""
        if (element := self.find(name)) is None:
            return []
        items = element.findall("*/rdf:li", NAMESPACES) or [element]
        return [text for item in items if (text := get_text(item)).strip()]

    def set_values(self, name: str, values: Sequence[str]) -> None:
        """Replace a property. A language alternative keeps its translations."""
        array_type, old = ARRAY_TYPES.get(name), self.find(name)
        self.delete(name)
        element = add_element(self._descriptions[0], name, None if array_type else values[0])
        if array_type == "rdf:Alt":
            alternatives = add_element(element, array_type)
            add_element(alternatives, "rdf:li", "\n".join(values)).set(_LANGUAGE, "x-default")
            for item in [] if old is None else old.findall("*/rdf:li", NAMESPACES):
                if item.get(_LANGUAGE, "x-default") != "x-default":
                    alternatives.append(item)
        elif array_type:
            container = add_element(element, array_type)
            for value in values:
                add_element(container, "rdf:li", value)
        indent_property(element)

    def delete(self, name: str) -> None:
        """Remove a top-level property if it exists."""
        while (element := self.find(name)) is not None:
            remove_element(element)

    def delete_matching(self, name_prefix: str) -> None:
        """Remove each top-level property whose qualified name starts with `name_prefix`."""
        for element in list(self._iter_properties()):
            if str(element.tag).startswith(_expand_name(name_prefix)):
                remove_element(element)

    def get_array_texts(self, name: str) -> list[str]:
        """Return the items of an array property, or raise `XmpError` if it is a structure."""
        if (element := self.find(name)) is None:
            return []
        return [get_text(item) for item in get_items(ensure_array(element))]

    def _iter_properties(self) -> Iterator[Element]:
        """Yield the top-level properties. Each that is an attribute becomes an element."""
        for description in self._descriptions:
            for tag, value in description.items():
                uri = etree.QName(tag).namespace
                if uri and uri not in (NAMESPACES["rdf"], _XML_NAMESPACE):
                    del description.attrib[tag]
                    etree.SubElement(description, tag).text = value
            yield from description.iterchildren(etree.Element)


def sanitize_text(text: str) -> str:
    """Replace control characters, line breaks included, and all else that XML forbids."""
    return re.sub(r"[\t\n\r]", "\ufffd", _INVALID_XML_CHARACTER.sub("\ufffd", text))


def add_element(parent: Element, name: str, value: str | Struct | None = None) -> Element:
    """Append and return a child with a text or structure `value`, declaring its namespaces."""
    names = [name, *value] if isinstance(value, Mapping) else [name]
    prefixes = (qualified_name.partition(":")[0] for qualified_name in names)
    declared = parent.nsmap.values()
    nsmap = {key: NAMESPACES[key] for key in prefixes if NAMESPACES[key] not in declared}
    element = etree.SubElement(parent, _expand_name(name), nsmap=nsmap)
    if isinstance(value, str):
        # An empty text would serialize differently once the packet has been parsed again.
        element.text = _INVALID_XML_CHARACTER.sub("\ufffd", value) or None
    elif value is not None:
        element.set(_expand_name("rdf:parseType"), "Resource")
        for field, field_value in value.items():
            add_element(element, field, field_value)
    return element


def remove_element(element: Element) -> None:
    """Detach `element` from its parent."""
    if (parent := element.getparent()) is not None:
        parent.remove(element)


def ensure_array(element: Element, array_type: str = "rdf:Bag") -> Element:
    """Return a property's array. A simple value, which some programs write, becomes its item."""
    for array in element.iterchildren(*map(_expand_name, ("rdf:Bag", "rdf:Seq", "rdf:Alt"))):
        return array
    if len(element) or element.attrib:
        raise XmpError(f"its {etree.QName(element).localname} is not an array")
    value, element.text = (element.text or "").strip(), None
    array = add_element(element, array_type)
    if value:
        add_element(array, "rdf:li", value)
    return array


def get_items(array: Element) -> list[Element]:
    """Return the `rdf:li` children of `array`."""
    return array.findall("rdf:li", NAMESPACES)


def get_text(item: Element) -> str:
    """Return the text of `item`, which may be qualified through `rdf:value`."""
    return item.findtext(".//rdf:value", namespaces=NAMESPACES) or item.text or ""


def ensure_struct(struct: Element) -> Element:
    """Return the parent element of a structure's fields, in either serialization."""
    if (nested := struct.find("rdf:Description", NAMESPACES)) is not None:
        return nested
    if _expand_name("rdf:parseType") not in struct.attrib:
        if len(struct) or struct.attrib or (struct.text or "").strip():
            raise XmpError(f"its {etree.QName(struct).localname} is not a structure")
        struct.set(_expand_name("rdf:parseType"), "Resource")
    return struct


def get_field_text(struct: Element, name: str) -> str:
    """Return the text of a structure's field, stored as an attribute or as an element."""
    parents, tag = [struct, *struct.findall("rdf:Description", NAMESPACES)], _expand_name(name)
    return "".join(parent.get(tag) or parent.findtext(tag) or "" for parent in parents)


def indent_property(element: Element) -> None:
    """Indent one property, and leave the whitespace of the others unchanged."""
    depth = len(list(element.iterancestors()))
    etree.indent(element, " ", level=depth)
    if (previous := element.getprevious()) is not None:
        previous.tail = "\n" + " " * depth
    elif (parent := element.getparent()) is not None:
        parent.text = "\n" + " " * depth
    element.tail = "\n" + " " * (depth - (element.getnext() is None))


def _expand_name(name: str) -> str:
    """Convert `prefix:name` to lxml's `{uri}name`."""
    prefix, _, local = name.partition(":")
    return f"{{{NAMESPACES[prefix]}}}{local}"
